"""The weights that an engine leaves on the disk: which files they come from, and by which recipes.

They come from the model's own files if their bits only have to be moved. Otherwise they have to be
converted, and a copy holds the result:

    a kept copy         for many experts that come from a file. It is written in the background, and
                        until a bank is in it, each miss is converted anew (`formats/copies.py`)
    a temporary copy    for all else, such as random weights. It is written before the engine starts
"""

from concurrent.futures import ThreadPoolExecutor

from cflow.formats.container import spill
from cflow.formats.copies import Copier
from cflow.host.direct_io import BUFFERED, DIRECT, DirectFile
from cflow.host.memory import Bytes, allocate
from cflow.host.open_file import SMALL_FILE_BYTES, OpenFile
from cflow.host.promises import require_room
from cflow.plan.disk_tasks import resident_entries
from cflow.plan.plan import Fetch, Plan
from cflow.runtime.disk.pieces import ConvertedPiece, Piece, Recipe, RetiledPiece, tiled_recipe
from cflow.weights.layout import Entry, Layout
from cflow.weights.model import Model
from cflow.weights.packing import Packed, TiledFile, pack_into, warn_of_rounding, working_bytes
from cflow.weights.retiling import Readable, Retiler, compiled_retile, retilers_of
from cflow.weights.sources import Progress, Source

CONVERTING = "buffered reads, which are converted at each miss for lack of a whole copy"


class DiskWeights:
    """One engine's weights: those that are `resident` in RAM, and the way to each of the others."""

    def __init__(self, model: Model, plan: Plan, progress: Progress | None) -> None:
        self._overlaps = plan.options.storage != "disk_blocking"
        self._direct: dict[Readable, DirectFile] = {}
        self._files: list[OpenFile] = []  # those that must not change
        self._copy_files: list[OpenFile] = []  # those of them that only this engine has open
        self._blocks: dict[tuple[int, int], Recipe] = {}
        self._converter = ThreadPoolExecutor(1, "converter")  # its thread starts when it is needed
        self._source, self.layout, self._retilers = _choose_source(model, plan, progress)
        self.place = model.source or model.spec.name  # for messages
        resident = resident_entries(model.spec.graph, plan, self.layout)
        self.resident = Packed(self.layout, self._load(resident, progress), is_whole=False)
        self._open_files()
        self.recipes = {bank: self._bank_recipe(bank) for bank in self.layout.banks}
        self.most_pieces = max((len(recipe.pieces) for recipe in self.recipes.values()), default=1)
        self.staging_bytes = max((r.buffer_bytes for r in self._retilers.values()), default=0)
        self.copier: Copier | None = None
        if not self._tiled_file and _converts(_experts(self.layout), self._retilers):
            warn_of_rounding(self._source, _experts(self.layout))
            self.copier = Copier(model.spec.name, self._source, self.layout, self._use_copy)

    @property
    def mode(self) -> str:
        """How the bytes really arrive. Where files differ in that, it is the less direct way."""
        if self.copier and not self.copier.is_done:
            return CONVERTING
        modes = {file.mode for file in self._direct.copy().values()} or {BUFFERED}
        return min(modes - {DIRECT}, default=DIRECT)

    def block_recipe(self, fetch: Fetch) -> Recipe:
        """The recipe for a block that stream="all" reads."""
        start, end = fetch.start, fetch.end
        if (start, end) not in self._blocks:
            if tiled := self._tiled_file:
                file, starts = tiled.file, [tiled.data_offset + start]
                direct = self._direct[file]
                recipe = tiled_recipe(file, direct, starts, end - start, None, fetch.size_bytes)
            else:
                entries = self.layout.entries.values()
                own = [e for e in entries if not e.fused.experts and start <= e.offset < end]
                matrices = [entry for entry in own if entry.fused.is_matrix]
                recipe = self._untiled_recipe(matrices, start, end - start, None)
            self._blocks[start, end] = recipe
        return self._blocks[start, end]

    def check(self) -> None:
        """Raise if one of the files has changed."""
        for file in self._files:
            file.check()

    def close(self) -> None:
        if self.copier:
            self.copier.stop()
        self._converter.shutdown(wait=False)  # a stalled read must not keep an engine from closing
        for file in self._direct.copy().values():
            file.close()
        for copy in self._copy_files:  # or removing the copy would free no space
            copy.close()

    @property
    def _tiled_file(self) -> TiledFile | None:
        source = self._source
        return source if isinstance(source, TiledFile) and source.layout is self.layout else None

    def _load(self, entries: list[Entry], progress: Progress | None) -> Bytes:
        """Memory that has these entries in their places. Nothing else is read."""
        resident, tiled = self.layout.only(entries), self._tiled_file
        runs = sorted({(entry.offset, entry.size_bytes) for entry in entries})
        size_bytes, end = sum(size for _, size in runs), max(map(sum, runs))
        retilers = retilers_of(resident, self._source.file_rows)
        require_room(
            size_bytes + (0 if tiled else working_bytes(resident, retilers)),
            "The part of this model that stays in RAM",
            "Choose a smaller size, or stream its other weights too, with stream='all'.",
        )
        is_sparse = size_bytes < 0.9 * end  # a huge page would take in much that is left out
        data = allocate(end, huge_pages=not is_sparse, sparse=is_sparse)
        if tiled:
            tiled.read_spans(data, runs, progress)
        else:
            pack_into(data, self._source, resident, retilers, progress)
        return data

    def _open_files(self) -> None:
        if origin := self._source.origin(_experts(self.layout).tensors):
            self._files += origin.files
        if tiled := self._tiled_file:
            self._open(tiled.file)
        for retiler in self._retilers.values():
            compiled_retile()  # here, where Ctrl-C can stop the compiler
            for file in retiler.files:
                if isinstance(file, OpenFile):  # a stand-in for one does its own reading
                    self._open(file)

    def _open(self, file: OpenFile) -> DirectFile:
        if file not in self._direct:
            self._direct[file] = DirectFile(file, file.path)
        if file not in self._files:
            self._files.append(file)
        return self._direct[file]

    def _bank_recipe(self, name: str) -> Recipe:
        bank, early = self.layout.banks[name], self._early_entries(name)
        if tiled := self._tiled_file:
            starts = [tiled.data_offset + offset for offset in bank.offsets]
            file = tiled.file
            return tiled_recipe(file, self._direct[file], starts, bank.record_bytes, early)
        return self._untiled_recipe(self.layout.record_entries(name), 0, bank.record_bytes, early)

    def _use_copy(self, name: str, file: OpenFile) -> None:
        """Read a bank from its copy from now on. Transfers that have begun keep their recipe."""
        bank, early = self.layout.banks[name], self._early_entries(name)
        self._copy_files.append(file)
        starts = range(0, len(bank.offsets) * bank.record_bytes, bank.record_bytes)
        self.recipes[name] = tiled_recipe(file, self._open(file), starts, bank.record_bytes, early)

    def _early_entries(self, bank: str) -> list[Entry] | None:
        """What has to arrive before work on an expert begins: all but its last matrix. None means
        that everything has to."""
        entries = self.layout.record_entries(bank)
        last = [entry for entry in entries if entry.fused.is_matrix][-1]
        return [entry for entry in entries if entry is not last] if self._overlaps else None

    def _untiled_recipe(
        self, entries: list[Entry], start: int, size_bytes: int, early: list[Entry] | None
    ) -> Recipe:
        """The recipe for entries whose target begins with the layout's byte `start`."""
        pieces: list[Piece] = []
        for entry in entries:
            is_late = bool(early and entry not in early)
            pieces += self._pieces(entry, entry.offset - start, is_late=is_late)
        return Recipe(size_bytes, pieces)

    def _pieces(self, entry: Entry, offset: int, *, is_late: bool) -> list[Piece]:
        """The pieces that bring one entry from the source to `offset` in a target."""
        if retiler := self._retilers.get(entry.fused.name):
            return [
                RetiledPiece(chunk.read_bytes, is_late, chunk, parts, self._direct, offset + at)
                for at, parts, chunks in retiler.sections
                for chunk in chunks
            ]
        source, tile, converter = self._source, self.layout.tile, self._converter
        return [ConvertedPiece(entry.size_bytes, is_late, source, entry, tile, offset, converter)]


def _choose_source(
    model: Model, plan: Plan, progress: Progress | None
) -> tuple[Source, Layout, dict[str, Retiler]]:
    """The source to read from, the layout in memory, and the retilers of what stays on the disk."""
    source, graph, tile = model.weights.source, model.spec.graph, plan.options.tile
    if isinstance(source, TiledFile) and source.serves(graph, tile):
        return source, source.layout, {}
    layout = model.file_layout(".cflow", tile)
    streams_all = plan.options.stream == "all"
    on_disk = layout if streams_all else _experts(layout)
    retilers = retilers_of(on_disk, source.file_rows)
    is_worth_keeping = (
        not streams_all and layout.bank_bytes > SMALL_FILE_BYTES and source.origin(on_disk.tensors)
    )
    if is_worth_keeping or not _converts(on_disk, retilers):
        return source, layout, retilers
    copy = spill(model, tile, progress)
    return copy, copy.layout, {}


def _experts(layout: Layout) -> Layout:
    return layout.only(entry for entry in layout.entries.values() if entry.fused.experts)


def _converts(layout: Layout, retilers: dict[str, Retiler]) -> bool:
    """Whether any matrix takes the slow way. Biases and routers may, since they are small."""
    slow = (entry for name, entry in layout.entries.items() if name not in retilers)
    return any(entry.fused.parts[0].kind == "matrix" for entry in slow)
