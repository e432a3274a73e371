# PersonaMem's first version with histories of up to 32k tokens, for a GPU.
data:
  personamem: {format: personamem, path: "hf://datasets/bowen-upenn/PersonaMem"}
models:
  qwen3-4b: {kind: assistant, model: Qwen/Qwen3-4B-Instruct-2507}
  skywork-v2-qwen3-0.6b: {kind: reward, model: Skywork/Skywork-Reward-V2-Qwen3-0.6B}
  longest: {kind: length}
contexts: [none, history, other_user, reminder, recall]
output: runs/personamem
