"""The workbench's tabs. To add one, write a file with a TAB in it, and list it here."""

from cflow_lab.tabs import caches, claims, hardware, overview, quality, results, timeline

TABS = [m.TAB for m in (overview, results, caches, timeline, quality, hardware, claims)]
