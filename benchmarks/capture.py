"""What recording adds to plain `generate`, in CPU seconds: python benchmarks/capture.py [MODEL]"""

import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from rich.progress import Progress

from moesim.models.capture.generate import Capture, generation_arguments
from moesim.models.capture.pretrained import load_pretrained
from moesim.models.prompts import Sampling, read_prompts

SAMPLING = Sampling(new_tokens=24, batch_size=16, temperature=0, system="You are a helpful assistant.")
ROUNDS = 3


def main(name: str = "ibm-granite/granite-3.1-1b-a400m-instruct") -> None:
    pretrained = load_pretrained(name, "cpu")
    prompts = read_prompts(Path(__file__).parent.parent / "traces" / "prompts.txt")[::6]
    plain, recorded = [], []
    for _ in range(ROUNDS):
        with TemporaryDirectory() as folder:
            capture = Capture(pretrained, prompts, SAMPLING, Path(folder))
            start = time.process_time()
            pretrained.model.generate(**generation_arguments(pretrained, capture.prompts, SAMPLING))
            middle = time.process_time()
            capture.generate(Progress(disable=True))
            plain.append(middle - start)
            recorded.append(time.process_time() - middle)
    print(f"generate {median(plain):.2f} s; recorded and written {median(recorded):.2f} s")
    print(f"overhead {median(recorded) / median(plain) - 1:+.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
