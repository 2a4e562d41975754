"""How much of Q4_0's loss in perplexity calibration wins back, on another text than its own."""

import argparse

import cflow

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibrate-on", default="tinystories")
    parser.add_argument("--score-on", default="tinystories-valid")
    given = parser.parse_args()
    model = cflow.load(given.model)
    variants = (
        model,
        model.replace(quant="q4_0", head_quant="q4_0"),
        cflow.calibrate(model, given.calibrate_on, head_quant="q4_0"),
    )
    exact, plain, better = (
        cflow.perplexity(v, given.score_on, max_tokens=8192).perplexity for v in variants
    )
    print(f"Perplexity (measured): f32 {exact:.2f}, Q4_0 {plain:.2f}, calibrated Q4_0 {better:.2f}")
    print(f"That closes {(plain - better) / (plain - exact):.0%} of the gap.")
