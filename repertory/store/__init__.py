"""What a run keeps on disk and in its mirror.

One rule covers missing, damaged and forked state: **a run deletes only what it has itself
replaced with something newer and sound.** What is missing or unreadable is recovered from another
copy, if there is one. Whatever else is in the way moves to `set-aside/`. Where going on would take
a guess, the command is refused, and changes nothing.
"""
