"""Real checkpoints against transformers."""

import numpy as np
import pytest
import torch
import transformers

import cflow
from cflow.formats.hf.model import folder_of
from cflow.text.prompts import prompt_ids
from cflow.training.transformers_peer import load_rounded
from equations import mean_kl
from family_checks import engine_logits


def reference(model, ids, quant="f32"):
    return load_rounded(folder_of(model), quant)(torch.tensor([ids])).logits[0].numpy()


@pytest.fixture(scope="module")
def smollm2(hub_model, story):
    model = hub_model()
    ids = model.tokenizer.encode(story + story.lower()).ids[:700]
    assert len(ids) == 700
    return model, ids, reference(model, ids)


def test_smollm2_as_it_is_stored(smollm2):
    model, ids, expected = smollm2
    assert model.quant == "bf16"
    logits = engine_logits(model, ids)
    difference, same = (
        np.abs(logits - expected).max(),
        np.mean(logits.argmax(1) == expected.argmax(1)),
    )
    print(f"largest difference {difference:.2g}, the same argmax at {same:.1%}")
    assert difference <= 0.05
    assert same >= 0.99


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
def test_smollm2_quantised(smollm2, quant):
    model, ids, exact = smollm2
    divergence = mean_kl(
        exact if quant == "q8_0" else reference(model, ids, quant),
        engine_logits(model.replace(quant=quant, head_quant=quant), ids),
    )
    print(f"{quant}: mean KL {divergence:.4f}")
    assert divergence <= 0.01


def test_chat_template_and_perplexity_match_transformers(smollm2, story):
    model = smollm2[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(model))
    expected = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hé {{x}}"}], add_generation_prompt=True
    )
    assert prompt_ids(model, "Hé {{x}}", 2048, chat=True) == expected["input_ids"]
    ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(story[:400])]])
    loss = load_rounded(folder_of(model), "f32")(ids, labels=ids).loss.item()
    result = cflow.perplexity(model, [story[:400]])
    assert result.perplexity == pytest.approx(np.exp(loss), rel=1e-3)
    assert result.bits_per_byte == pytest.approx(
        loss * (ids.numel() - 1) / np.log(2) / 400, rel=1e-3
    )


def test_smollm2_talks_without_torch(smollm2, run_python):
    program = f"""
        import sys, cflow
        with cflow.Engine(cflow.load("{smollm2[0].spec.name}", quant="q8_0")) as engine:
            tokens = engine.generate("What is the capital of France?", chat=True)
            print("".join(token.text for token in tokens))
        assert not {{"torch", "transformers"}} & sys.modules.keys()
    """
    assert "Paris" in run_python(program)


def test_pythia_as_it_is_stored(hub_model, story):
    model = hub_model("EleutherAI/pythia-160m")
    ids = model.tokenizer.encode(story).ids[:100]
    # Its logits are near 800 and its attention scores are huge, so float32 itself is the limit.
    assert mean_kl(reference(model, ids), engine_logits(model, ids)) < 1e-4


@pytest.mark.filterwarnings("error::UserWarning")  # its stored causal masks are not left over
def test_gpt2_in_f32_up_to_its_last_position(hub_model, story):
    model = hub_model("openai-community/gpt2")
    ids = model.tokenizer.encode(story * 4).ids[:1024]
    assert len(ids) == 1024
    difference = np.abs(engine_logits(model, ids) - reference(model, ids)).max()
    print(f"largest difference {difference:.2g}")
    assert difference <= 0.01
