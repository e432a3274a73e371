# For `forwhom build`: pairs for the questions of six bundled users. Such small models keep few of them.
kind: pairs
data:
  format: questions
  path: ${bundled:demo.jsonl}
  users: ${bundled:demo_users.jsonl}
  segments: [taste]
  max_users: 6
writer: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
judge: {model: HuggingFaceTB/SmolLM2-360M-Instruct}
aspects: 3
words: 50
output: builds/demo
