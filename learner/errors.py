"""The learner's own errors."""


class DivergedError(FloatingPointError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"training diverged: {what} is not finite. Try a lower algo.lr, or algo.max_grad_norm"
        )
