import random

from streamconv.engine.tiles import Overlaps


def test_it_finds_exactly_the_boxes_that_share_an_element():
    rng, overlaps = random.Random(0), Overlaps(lambda box: box)

    def random_box(axes):
        return tuple(tuple(sorted(rng.sample(range(12), 2))) for _ in range(axes))

    def meets(one, other):
        return all(set(range(*ours)) & set(range(*theirs)) for ours, theirs in zip(one, other, strict=True))

    for axes in (1, 2, 2, 4):
        boxes = tuple(random_box(axes) for _ in range(50))
        for wanted in (random_box(axes) for _ in range(20)):
            assert overlaps.candidates(boxes, wanted) == [box for box in boxes if meets(box, wanted)]
