# A small model plays 24 personas. They compare short answers (a) with long ones (b), and fill in a survey.
# Half of them want short answers, so a model that stays in character makes opposite calls for the two halves.
# This one is too small for that, and makes no call.
data:
  longer_answers:
    format: ab_test
    path: ${bundled:demo_ab_test.jsonl}
    users: ${bundled:demo_personas.csv}
    segments: [reading]
    note: A language model wrote the personas and the answers.
  poll:
    format: survey
    path: ${bundled:demo_survey.jsonl}
    users: ${bundled:demo_personas.csv}
    segments: [reading, diet]
    note: A language model wrote the personas and the questions.
models:
  smollm2-135m: {kind: simulated_user, model: HuggingFaceTB/SmolLM2-135M-Instruct}
  longest: {kind: length}
contexts: [none, persona, "other_user:persona"]
output: runs/demo-populations
