"""What a token reads, where the caches miss, and what tiles do about it."""

from cflow_lab.views.caches.l1_walk import WalkView
from cflow_lab.views.caches.layout import LayoutView
from cflow_lab.views.caches.misses import MissesView
from cflow_lab.views.caches.panels_and_tiles import PanelsAndTilesView
from cflow_lab.views.caches.tile_map import TileMapView
from cflow_lab.views.caches.tiles_against_rows import TilesAgainstRowsView
from cflow_lab.views.caches.traffic import TrafficView
from cflow_lab.widgets.tab import Tab

TAB = Tab(
    "Bytes and caches",
    {
        "traffic": ("Bytes", TrafficView),
        "misses": ("Misses", MissesView),
        "tiles_against_rows": ("Tiles or rows", TilesAgainstRowsView),
        "l1_walk": ("Inside L1", WalkView),
        "tile_map": ("Best tile", TileMapView),
        "layout": ("File layout", LayoutView),
    },
    only_alone={"panels_and_tiles": PanelsAndTilesView},
)
