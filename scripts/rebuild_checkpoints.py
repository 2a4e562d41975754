"""Train the shipped checkpoints and redo the quality study. It resumes from what is in --runs."""

import argparse
from pathlib import Path

from cflow.studies.checkpoint_quality import rebuild
from cflow.training.settings import TrainingSettings

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", default="tinystories")
    parser.add_argument("--validation", default="tinystories-valid")
    parser.add_argument("--tokens", type=int, default=TrainingSettings.tokens)
    parser.add_argument("--runs", type=Path, default=Path("runs"))
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[1] / "data")
    rebuild(**vars(parser.parse_args()))
