"""The figures of a comparison. Each is the module of its name, whose `draw` yields nothing if it has nothing to say.

Importing this package loads no plotting library.
"""

FIGURES = {  # in the page's order, each with the question that it answers
    "sparsity": "What does running only the chosen experts gain?",
    "quality": "What does the speed cost in quality?",
    "faults": "What does a fault do to latency?",
    "serving": "How much load can it serve?",
    "latency": "How long does each take?",
    "speedup": "By how much does each beat the baseline?",
    "delta": "What does it cost to prefetch more safely?",
    "replication": "What do replicas buy for their memory?",
    "time_split": "Where does the time go?",
    "timeline": "What waits for what?",
    "distribution": "How bad is the tail?",
    "prefetch": "Do prefetches land in time?",
    "topology": "Which links are busy?",
    "memory": "What fills the GPU?",
}
