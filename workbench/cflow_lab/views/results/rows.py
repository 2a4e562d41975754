"""Every measured speed as a row, with its settings: `Workbench.results`, and the CSV file."""

from typing import Any

from cflow_lab.session import questions
from cflow_lab.session.results import LIVE, Timing
from cflow_lab.session.session import Session
from cflow_lab.session.settings import DECLARATIONS
from cflow_lab.spreadsheet import as_csv
from cflow_lab.widgets.download import Download

COLUMNS = [
    *DECLARATIONS,
    *("tokens_per_second", "method", "l1_misses", "perplexity", "predicted_tokens_per_second"),
    *("baseline_row", "ratio", "ratio_low", "ratio_high"),
    *("weight_bytes", "kv_cache_bytes", "path_bytes", "storage_mode", "cpu"),
    *("expert_cache_bytes", "expert_hit_rate", "timed_tokens"),
    *("tokens_per_step", "accepted_share", "baseline_tokens_per_second"),
]


def result_rows(session: Session) -> list[dict[str, Any]]:
    """A row for each timing. A setting that does not apply is None. `baseline_row` counts from 0.

    A ratio is the row's speed over `baseline_tokens_per_second`, which is from the same turns. The
    live row of the opening settings goes on being timed, so its own speed may differ from that.
    """
    results = session.results
    numbers = {id(timing): number for number, timing in enumerate(results.timings)}
    live = {
        timing.configuration.key(): number
        for number, timing in enumerate(results.timings)
        if timing.method == LIVE
    }

    def row_of(baseline: Timing) -> int | None:
        return numbers.get(id(baseline), live.get(baseline.configuration.key()))

    rows = []
    for timing in results.timings:
        of, ratio = timing.configuration, timing.ratio
        scores = questions.scores(results, of)
        predicted = results.get(questions.predicted_speed, of)  # it is for plain decoding
        tokens = "text" if timing.experts and timing.experts.on_text else "random"
        row = of.values | {
            "tokens_per_second": timing.tokens_per_second,
            "method": timing.method,
            "l1_misses": scores.misses and scores.misses.l1,
            "perplexity": scores.quality and scores.quality.perplexity,
            "predicted_tokens_per_second": None if of.drafts else predicted,
            "baseline_row": timing.baseline and row_of(timing.baseline),
            "baseline_tokens_per_second": timing.baseline and timing.baseline.tokens_per_second,
            "ratio": ratio and ratio.value,
            "ratio_low": ratio and ratio.low,
            "ratio_high": ratio and ratio.high,
            "weight_bytes": of.sizes.weight_bytes,
            "kv_cache_bytes": of.sizes.kv_cache_bytes,
            "path_bytes": of.path_bytes,
            "expert_cache_bytes": timing.experts.cache_bytes if timing.experts else 0,
            "expert_hit_rate": timing.experts and timing.experts.cached,
            "timed_tokens": "written" if timing.on_own_text else tokens,
            "tokens_per_step": timing.drafting.tokens_per_step if timing.drafting else 1.0,
            "accepted_share": timing.drafting and timing.drafting.accepted,
            "storage_mode": timing.storage_mode,
            "cpu": results.cpu,
        }
        rows.append(row)
    return rows


def csv_button(session: Session) -> Download:
    def content() -> str:
        with session.lock:
            return as_csv(result_rows(session), COLUMNS)

    return Download("Download every timing as CSV", "results.csv", content)
