"""The text that a pretrained model's routers take as familiar, when a capture has no profile of its own.

What a model was trained on is seldom known, and a capture's own requests would make each capture a scale of its own.
`prose.txt` is model-written English: sixteen questions, each on a line above its answer. To change it is to change
every `request_variance`.
"""

from pathlib import Path

from moesim.models.capture.pretrained import Pretrained
from moesim.models.prompts import Prompt

PROSE = Path(__file__).with_suffix(".txt")


def prose_tokens(pretrained: Pretrained, chat: bool, system: str | None) -> list[list[int]]:
    """Each question, put as the capture's prompts are, and its answer, cut to the model's context."""
    sequences = []
    for exchange in PROSE.read_text(encoding="utf-8").split("\n\n"):
        question, _, answer = exchange.partition("\n")
        prompt = Prompt("moesim's own prose", [{"role": "user", "content": question}]).with_system(system)
        sequences.append(
            pretrained.tokens(prompt, chat) + pretrained.tokenizer.encode(answer, add_special_tokens=False)
        )
    return [tokens[: pretrained.context and pretrained.context - 1] for tokens in sequences if tokens]
