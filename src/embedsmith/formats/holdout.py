"""How many questions are held out for choosing the better model, by prep or by finetune."""

DEV_SHARE = 0.1
MOST_HELD_OUT = 1000
"""Of cut-outs in one split, and of the questions that finetune holds out by itself."""

_FEWEST_FOR_DEV = 50


def dev_size(questions: int, share: float = DEV_SHARE) -> int:
    """`share` of the distinct questions, but at least 50 where a fifth of them allows it."""
    return max(int(questions * share), min(_FEWEST_FOR_DEV, questions // 5))
