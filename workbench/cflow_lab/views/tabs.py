"""The workbench's tabs, from left to right."""

from cflow_lab.views.caches.tab import TAB as CACHES
from cflow_lab.views.claims.tab import TAB as CLAIMS
from cflow_lab.views.hardware.tab import TAB as HARDWARE
from cflow_lab.views.overview.tab import TAB as OVERVIEW
from cflow_lab.views.quality.tab import TAB as QUALITY
from cflow_lab.views.results.tab import TAB as RESULTS
from cflow_lab.views.token.tab import TAB as TOKEN

TABS = (OVERVIEW, RESULTS, CACHES, TOKEN, QUALITY, HARDWARE, CLAIMS)
