"""llama.cpp as a peer: its bare decode call, with a thread pool and its fastest settings."""

import ctypes
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cflow.errors import require
from cflow.measure.peers import fairness
from cflow.measure.peers.rivals import serve
from cflow.measure.workload import Workload
from cflow.quants.formats import Floats


class _PoolSettings(ctypes.Structure):
    """Room for ggml's `ggml_threadpool_params`, which only ggml itself writes and reads."""

    _fields_ = (("room", ctypes.c_uint64 * 1024),)


def check_build(system_info: str, cpu_features: frozenset[str]) -> None:
    flags = fairness.VECTOR_FLAGS.values()
    fairness.require_vectors(
        [flag for flag in flags if f" {flag} = 1" not in f" {system_info}"],
        cpu_features,
        f"Build it here: {fairness.llama_cpp_build_command(cpu_features)}",
    )


def _library() -> Any:
    """llama.cpp's C library, since the Python package does not wrap the functions for thread
    pools."""
    import llama_cpp as api

    return api.llama_cpp._lib  # noqa: SLF001


def thread_pool(threads: int) -> ctypes.c_void_p | None:
    """A pool of threads, or None if llama.cpp offers none. Without one, it makes a pool anew for
    every token."""
    library, settings = _library(), _PoolSettings()
    if not hasattr(library, "ggml_threadpool_new"):
        return None
    library.ggml_threadpool_params_init(ctypes.byref(settings), threads)
    library.ggml_threadpool_new.restype = ctypes.c_void_p
    return ctypes.c_void_p(library.ggml_threadpool_new(ctypes.byref(settings)))


def quantise_file(source: Path, target: Path, mix: str, *, keep_split: bool = False) -> None:
    """What llama-quantize does. `mix` is a name such as "Q4_K_M". With `keep_split`, each shard of
    the source gives a shard, and llama.cpp adds the numbers and ".gguf" to `target`."""
    import llama_cpp as api

    api.llama_backend_init()
    settings = api.llama_model_quantize_default_params()
    settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{mix}")
    settings.allow_requantize, settings.keep_split = True, keep_split
    failed = api.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings))
    require(not failed, f"llama.cpp could not quantise {source} to {mix}.")


class Llama:
    """One context of a loaded model."""

    def __init__(
        self, model: Any, context: int, threads: int, *, flash: bool, f32_cache: bool
    ) -> None:
        import llama_cpp as api

        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash)
        settings.type_k = settings.type_v = api.GGML_TYPE_F32 if f32_cache else api.GGML_TYPE_F16
        settings.offload_kqv = settings.op_offload = False
        settings.swa_full = False  # as in its own programs: a window's cache is no longer than that
        self.api = api
        self._depth, self._state = 0, (ctypes.c_uint8 * 0)()
        self.context = api.llama_init_from_model(model, settings)
        require(self.context, "llama.cpp could not make a context for this model.")
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    @staticmethod
    def load(path: str, *, repack: bool = True, copy: bool = False) -> Any:
        """A llama.cpp model. With `copy`, the weights are read into memory, where huge pages can
        hold them."""
        import llama_cpp as api

        api.llama_backend_init()
        settings = api.llama_model_default_params()
        settings.n_gpu_layers, settings.use_extra_bufts = 0, repack
        if copy and hasattr(settings, "load_mode"):
            settings.load_mode = api.LLAMA_LOAD_MODE_NONE
        elif copy:  # older versions
            settings.use_mmap = False
        model = api.llama_model_load_from_file(path.encode(), settings)
        require(model, "llama.cpp could not load this model.")
        return model

    def go_to(self, ids: list[int]) -> None:
        """Hold just these tokens, which start with those of the last call. Only the new ones are
        computed. A recurrent state cannot forget tokens, so a copy of it is kept to return to."""
        api, context = self.api, self.context
        api.llama_memory_clear(api.llama_get_memory(context), False)
        if self._depth:
            restored = api.llama_state_seq_set_data(context, self._state, len(self._state), 0)
            require(restored, "llama.cpp could not return to a state that it had saved.")
        if len(ids) > self._depth:
            self.feed([ids[self._depth :]], self._depth)
            state = (ctypes.c_uint8 * api.llama_state_seq_get_size(context, 0))()
            api.llama_state_seq_get_data(context, state, len(state), 0)
            self._depth, self._state = len(ids), state

    def feed(self, runs: list[list[int]], position: int) -> float:
        """Forget all from `position` on, then decode each run of ids. Returns the seconds taken."""
        api = self.api
        api.llama_memory_seq_rm(api.llama_get_memory(self.context), 0, position, -1)
        arrays = [(api.llama_token * len(run))(*run) for run in runs]
        batches = [api.llama_batch_get_one(array, len(array)) for array in arrays]
        started = time.perf_counter()
        failed = any(api.llama_decode(self.context, batch) for batch in batches)
        seconds = time.perf_counter() - started
        require(not failed, "llama.cpp failed to decode.")
        return seconds

    def logits(self) -> Floats:
        return np.ctypeslib.as_array(
            self.api.llama_get_logits_ith(self.context, -1), (self.vocab_size,)
        ).copy()


def setup(job: dict[str, Any], work: Workload) -> tuple[dict[str, Any], Callable[[], float]]:
    import llama_cpp as api

    from cflow.host.cpu import cpu_features

    system_info = api.llama_print_system_info().decode()
    check_build(system_info, cpu_features())
    file_bytes, f32_cache = Path(job["path"]).stat().st_size, job["quant"] == "f32"
    copy, pool = fairness.can_copy(file_bytes), thread_pool(job["threads"])
    trial = fairness.trial_work(work, file_bytes)
    models: dict[bool, Any] = {}
    peers: dict[tuple[bool, bool], Llama] = {}

    def speed(peer: Llama, part: Workload) -> float:
        ids = work.ids(peer.vocab_size)
        peer.go_to(ids[: part.depth])
        timed = ids[part.depth : part.context]
        runs = [timed] if part.prefill else [[token] for token in timed]
        return part.tokens / peer.feed(runs, part.depth)

    def warm_peer(flash: bool, repack: bool) -> Llama:
        if repack not in models:
            models[repack] = Llama.load(job["path"], repack=repack, copy=copy)
        if (flash, repack) not in peers:
            peer = peers[flash, repack] = Llama(
                models[repack], work.context, job["threads"], flash=flash, f32_cache=f32_cache
            )
            if pool:
                _library().llama_attach_threadpool(ctypes.c_void_p(peer.context), pool, pool)
            speed(peer, trial)
        return peers[flash, repack]

    best, _ = fairness.best_settings(
        {"flash": True, "repack": copy},
        {"flash": False} | ({"repack": False} if copy else {}),
        lambda settings: speed(warm_peer(**settings), trial),
    )
    chosen = warm_peer(**best)
    for peer in peers.values():
        if peer is not chosen:
            api.llama_free(peer.context)
    if unused := models.get(not best["repack"]):
        api.llama_model_free(unused)
    speed(chosen, work)
    notes = [
        f"flash attention {'on' if best['flash'] else 'off'}",
        f"repacking {'on' if best['repack'] else 'off'}",
        "a thread pool" if pool else "no thread pool",
        fairness.memory_text(copy),
        system_info.strip(" |"),
    ]
    about = {
        "version": f"llama-cpp-python {api.__version__}",
        "settings": "; ".join(notes),
        "kv_value_bytes": 4 if f32_cache else 2,
        "logits": chosen.logits()[:4096].tolist(),
    }
    return about, functools.partial(speed, chosen, work)


if __name__ == "__main__":
    serve(setup)
