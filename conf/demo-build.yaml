# For `forwhom build`: pairs for the questions of six bundled users. So small a model keeps few of them.
kind: pairs
data:
  format: questions
  path: ${bundled:demo.jsonl}
  users: ${bundled:demo_users.jsonl}
  segments: [taste]
  max_users: 6
writer: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
min_gap: 0   # its grades hardly differ, so at the default it would keep nothing
aspects: 3
words: 50
output: builds/demo
