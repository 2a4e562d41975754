# A small task for lm-evaluation-harness, to be run from the project's folder. Its questions are
# model-written. They serve to compare two back ends, and are too few to rank models.
task: quiz
dataset_path: json
dataset_kwargs:
  data_files:
    test: benchmarks/quiz.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "{{text}}"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
