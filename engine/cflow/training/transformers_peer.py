"""transformers as a peer for benchmarks. It lives here because it needs torch."""

import time
from collections.abc import Callable
from typing import Any

import torch

from cflow.measure.peers.rivals import serve
from cflow.measure.workload import Workload
from cflow.quants.formats import quantise
from cflow.weights.sources import quant_for_columns

_KEPT_IN_FLOAT = (".gate.weight", ".router.weight", ".wpe.weight")  # routers, learned positions


def load_rounded(folder: str, quant: str, head_quant: str | None = None) -> Any:
    """The checkpoint in float32, with each matrix rounded as the engine rounds it."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    head = model.get_output_embeddings().weight
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and not name.endswith(_KEPT_IN_FLOAT):
            rows = weight.detach().numpy().reshape(-1, weight.shape[-1])
            if isinstance(model.get_submodule(name.rpartition(".")[0]), transformers.Conv1D):
                rows = rows.T  # it is stored as [inputs, outputs]
            wanted = head_quant if head_quant and weight is head else quant
            columns = rows.shape[1]
            rows[:] = quantise(rows, quant_for_columns(columns, wanted)).floats(columns)
    return model.requires_grad_(False)


def setup(job: dict[str, Any], work: Workload) -> tuple[dict[str, Any], Callable[[], float]]:
    import transformers

    torch.set_num_threads(job["threads"])
    model = load_rounded(job["path"], **job["rounding"])
    ids = torch.tensor([work.ids(model.config.vocab_size)])
    runs = ids[:, work.depth :].split(work.tokens if work.prefill else 1, dim=1)

    @torch.inference_mode()
    def run() -> tuple[float, Any]:
        cache = transformers.DynamicCache(config=model.config)
        if work.depth:
            model(ids[:, : work.depth], past_key_values=cache, logits_to_keep=1)
        started = time.perf_counter()
        for tokens in runs:
            logits = model(tokens, past_key_values=cache, logits_to_keep=1).logits
        return work.tokens / (time.perf_counter() - started), logits

    about = {
        "version": f"transformers {transformers.__version__}, torch {torch.__version__}",
        "settings": "float32 arithmetic on the same rounded weights",
        "logits": run()[1][0, -1, :4096].tolist(),
    }
    return about, lambda: run()[0]


if __name__ == "__main__":
    serve(setup)
