"""Deals this machine's GPUs out to the runs of a sweep."""

from collections.abc import Mapping

from repertory.machine import CARD_SHARE_VARIABLE, VISIBLE_CARDS_VARIABLE


def deal_cards(free_bytes: Mapping[str, int], jobs: int) -> list[dict[str, str]]:
    """The environment variables of each of `jobs` places for a run, from each card's free bytes.

    Each place goes to the card that can then give it the most. Runs that start together all find
    a card empty, so those on one card are told their equal shares of it.
    """
    if not free_bytes:
        return [{} for _ in range(jobs)]
    cards: list[str] = []
    for _ in range(jobs):
        cards.append(max(free_bytes, key=lambda card: free_bytes[card] / (cards.count(card) + 1)))
    shares = {card: free_bytes[card] // cards.count(card) for card in cards}
    return [{VISIBLE_CARDS_VARIABLE: c, CARD_SHARE_VARIABLE: str(shares[c])} for c in cards]
