# Public routing traces. `moesim.trace.catalogue` has the meaning of each key.
# `requests` and `tokens` count what is kept, less any prompt tokens.

deepseek-v2-lite:
  model: deepseek-v2-lite
  about: >-
    Greedy decoding of chat, code, a story and a summary, at Q4_K_M in llama.cpp.
  repository: BrianBoitano/nvmoe
  commit: f895ad371f7ca403e43bf12c338fbb68cb020b72
  credit: Christopher Ayers
  licence: MIT
  requests: 4
  tokens: 1396
  files:
    - path: traces/dsv2lite-all.tokens.jsonl
      sha256: e4077c74235339e3842a5f225f1474a0ec094da6805cca06492100dec1758ab2
      lengths: [399, 399, 399, 199]

gpt-oss-120b:
  model: gpt-oss-120b
  about: >-
    Greedy decoding of code and a summary, at MXFP4 in llama.cpp. The chat and the story are left out: neighbouring
    tokens share 70% of their experts there, against 25% elsewhere.
  repository: BrianBoitano/nvmoe
  commit: f895ad371f7ca403e43bf12c338fbb68cb020b72
  credit: Christopher Ayers
  licence: MIT
  requests: 2
  tokens: 598
  files:
    - path: traces/gptoss-all.tokens.jsonl
      sha256: b21507ba9f44fbde7c74a5f287d051a40795aac3fe6dd03e19da149a1ae2bcad
      lengths: [399, 399, 399, 199]
      keep: [0, 399, 0, 199]

gpt-oss-20b:
  model: gpt-oss-20b
  about: >-
    Greedy bf16 decoding from raw-text prompts, so it is somewhat repetitive even with its loops cut. Ids are sorted
    by number.
  repository: pjordanandrsn/grouped-nf4-gemm
  commit: 36b8cca430855b16d321cfc8b951927a240adc64
  credit: Cerin Amroth LLC
  licence: MIT
  requests: 4
  tokens: 1259
  files:
    - path: bench/cold-engine/wall-real-routing-2026-08-21/gptoss_code.jsonl
      sha256: cd0367d35edc16096b6d0ecc0d3ca306fd29483db471810ad97b36d0a5c8d561
    - path: bench/cold-engine/wall-real-routing-2026-08-21/gptoss_dialogue.jsonl
      sha256: 67f8db3980e7efb62abb519e657059d868e1332435a1db83e2ae8f3d51128ab6
      keep: [199]
    - path: bench/cold-engine/wall-real-routing-2026-08-21/gptoss_math.jsonl
      sha256: 81c8167313796a941fb26e9a966b37d718d5e47019c8cbcf51ba009882097404
    - path: bench/cold-engine/wall-real-routing-2026-08-21/gptoss_prose.jsonl
      sha256: e85050accb9eaeaf20f2b8bed6db98d5cc5a00f887fe92540bd2df3e72f0c7a0
      keep: [36]

granite-3.0-3b-a800m:
  model: granite-3.1-3b-a800m
  about: >-
    Greedy bf16 decoding from raw-text prompts, so it is somewhat repetitive even with its loops cut. Ids are sorted
    by number. It was recorded from release 3.0, which has the shape of 3.1.
  repository: pjordanandrsn/grouped-nf4-gemm
  commit: 36b8cca430855b16d321cfc8b951927a240adc64
  credit: Cerin Amroth LLC
  licence: MIT
  requests: 4
  tokens: 923
  files:
    - path: bench/cold-engine/routing-trace/granite_code.jsonl
      sha256: f922e67cd6788b0a382ece613836812db5dd46e41d3986317954140c371a8942
    - path: bench/cold-engine/routing-trace/granite_dialogue.jsonl
      sha256: 8bb1e7b17f8d802ab7a15e3e491ccbf38046d7fa298c4946480db5a1402b17a7
      keep: [44]
    - path: bench/cold-engine/routing-trace/granite_math.jsonl
      sha256: f85c9da0c09693661a895df9262ef9c35a31f2ce60c7966843ccc9a3e88e25d0
      keep: [103]
    - path: bench/cold-engine/routing-trace/granite_prose.jsonl
      sha256: 8012d15df33571f5f0ca97e5dc4761a3062f4eb4268bb1a8e66d3dacb9eb2466
      keep: [264]

mixtral-8x7b:
  model: mixtral-8x7b
  about: >-
    MT-Bench: five chats of two turns in each of eight categories. Prompts and answers cannot be told apart, so all
    count as decode tokens. The preamble that all share, and the first turns that the second repeat, are left out.
  repository: angerybob/HD-MoE
  commit: 66b84d75f9504374fbf4826ddf1dba9db4def5ef
  credit: HaochenHuang
  licence: MIT
  requests: 40
  tokens: 28593
  preamble: 532
  turns: 2
  files:
    - path: expert_trace/mixtral/experts_coding_mixtral.json
      sha256: 76c395e90d35882f10742b330e93daedb6480f56ef5a35ef5ca9d9a53d7a37df
    - path: expert_trace/mixtral/experts_extraction_mixtral.json
      sha256: bf5a02f9bf8c153dd6f494c42f9ce4b7a833a17f29681231973cd0d0e4b11cd2
    - path: expert_trace/mixtral/experts_humanities_mixtral.json
      sha256: 9a229eb2ec3bcc07bc0ddfc4e8f325ffb630bda8a48d9a0ff0d058df422264af
    - path: expert_trace/mixtral/experts_math_mixtral.json
      sha256: 6076a48cd959af6a6f7f367f8eba473c6586416dd696f3568751afaac4bd4cbd
      keep: [623]
    - path: expert_trace/mixtral/experts_reasoning_mixtral.json
      sha256: 0d5fc83dfdabf2cbbf42658c1039f2e8b2a0508b812b32720b3c26e124751bd6
    - path: expert_trace/mixtral/experts_roleplay_mixtral.json
      sha256: 397d5c6bcd473014e0ccf2bac17ec13a4dbb132aae3645e397b37bb099f7fcc8
    - path: expert_trace/mixtral/experts_stem_mixtral.json
      sha256: cd13f34c4f36fa52c7665e6aa20da30ed182af8e766d308fc47d6cb78aa31c62
    - path: expert_trace/mixtral/experts_writing_mixtral.json
      sha256: 3c29d3ce1d146974ccbff83e5b79d47cbd70b4ade12d96a7b319cadafff11904

olmoe-1b-7b:
  model: olmoe-1b-7b
  about: >-
    Greedy decoding in llama.cpp, with one loop cut. The source does not mark its three requests, so equal lengths are
    assumed.
  repository: BrianBoitano/nvmoe
  commit: f895ad371f7ca403e43bf12c338fbb68cb020b72
  credit: Christopher Ayers
  licence: MIT
  requests: 3
  tokens: 722
  files:
    - path: traces/olmoe-all.tokens.jsonl
      sha256: bbaf11a63f26eb7b51f6fc548714c82bcb07ba5a2d107741753433cb078d7d45
      lengths: [299, 299, 299]
      keep: [299, 124]

olmoe-1b-7b-0924:
  model: olmoe-1b-7b
  about: >-
    Greedy bf16 decoding from raw-text prompts, so it is somewhat repetitive even with its loops cut. Ids are sorted
    by number. The dialogue is all loop, and is left out.
  repository: pjordanandrsn/grouped-nf4-gemm
  commit: 36b8cca430855b16d321cfc8b951927a240adc64
  credit: Cerin Amroth LLC
  licence: MIT
  requests: 3
  tokens: 408
  files:
    - path: bench/cold-engine/routing-trace/olmoe_code.jsonl
      sha256: 306677b51f2c155220f5647193068fe44c0e415db1e7c5959ba7015d961fcc8f
      keep: [95]
    - path: bench/cold-engine/routing-trace/olmoe_math.jsonl
      sha256: 44293dee0eed17d8a490a688e405d1aa6225b2c238f013ef07478189b5a47791
      keep: [79]
    - path: bench/cold-engine/routing-trace/olmoe_prose.jsonl
      sha256: 84531eb6a27c548e22152c38b3002d021b0b613f04ca0c5c32e3ddc7b348d368
      keep: [234]

olmoe-1b-7b-sampled:
  model: olmoe-1b-7b
  about: >-
    One coding prompt, sampled at temperature 0.7. Ids are sorted by number.
  repository: sqliteai/warp
  commit: 7f1fbba3cbaee0e9fdaffd940d87ff2dba9ee09b
  credit: SQLite Cloud, Inc.
  licence: Apache-2.0
  requests: 1
  tokens: 299
  files:
    - path: tests/trace_olmoe_299.jsonl
      sha256: 7d8e7f63551aa24ddab98134b267b6bdf1b4f55d72a6fa7589042f54a4a4383b

qwen1.5-moe-a2.7b:
  model: qwen1.5-moe-a2.7b
  about: >-
    Greedy bf16 decoding from raw-text prompts, so it is somewhat repetitive even with its loops cut. Ids are sorted
    by number. The maths is all loop, and is left out.
  repository: pjordanandrsn/grouped-nf4-gemm
  commit: 36b8cca430855b16d321cfc8b951927a240adc64
  credit: Cerin Amroth LLC
  licence: MIT
  requests: 3
  tokens: 543
  files:
    - path: bench/cold-engine/routing-trace/qwen_code.jsonl
      sha256: 144582ef9e5c8117aca76a68fabe3b53eda078ea33beabdd538af3cb2b06dc02
      keep: [52]
    - path: bench/cold-engine/routing-trace/qwen_dialogue.jsonl
      sha256: 5a98addefa5800f9fe6066e1fda09277bf97fb1a7bab4e345b5908a18867f946
      keep: [53]
    - path: bench/cold-engine/routing-trace/qwen_prose.jsonl
      sha256: dfb07d0249e41adfab0346417d0caa72be276124ef7dee7154be4190fff41cbc
      keep: [438]

qwen3-30b-a3b:
  model: qwen3-30b-a3b
  about: >-
    The log of a cache in MLX, probably of Instruct-2507 at 4 bits. It has no prompt tokens, and ids are sorted by
    number.
  repository: daylinkltd/sparsify
  commit: edc153e3bfc3059c4c14371d06aa223754f440dd
  credit: Daylink Ltd
  licence: MIT
  requests: 3
  tokens: 95
  select: "trace[*].{layer: @[0], experts: @[1]}"
  files:
    - path: experiments/qwen3_trace.json
      sha256: d831ca7e2489bea5ee5fd4016d76ffdc3d1f565862fc318126921a0c76056da1

qwen3-30b-a3b-top6:
  model: qwen3-30b-a3b
  about: >-
    Q4_K_M on a phone, run with top-6 where the model has top-8. The last layer routes only the last of the 28 prompt
    tokens.
  repository: Helldez/BigMoeOnEdge
  commit: 2d4f2b11db128cbe32da738ce114c0479542f458
  credit: Helldez
  licence: Apache-2.0
  requests: 1
  tokens: 128
  files:
    - path: docs/bench-data/2026-07-15-route-trace/qwen.route.csv
      sha256: 38257865c1447b5659b19696392f63df3bfcc1763b8050cb5a463b0aa999ead9
