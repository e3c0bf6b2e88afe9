import random


def mutations(data, count, seed=0):
    """Copies of `data` that are cut short, or have bytes changed, removed or repeated."""
    rng = random.Random(seed)
    for _ in range(count):
        mutant, at = bytearray(data), rng.randrange(len(data))
        match rng.randrange(6):
            case 0:
                del mutant[at:]
            case 1:
                del mutant[at : at + rng.randint(1, 8)]
            case 2:
                mutant[at:at] = data[rng.randrange(len(data)) :][: rng.randint(1, 16)]
            case _:
                mutant[at] ^= rng.choice([1, 2, 64, 128, 255, rng.randint(1, 255)])
        yield bytes(mutant)
