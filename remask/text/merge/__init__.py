"""Merges a lazy update, where comments stand for unchanged code, into the file it is for."""

from remask.text.merge.plan import Doubt, Merge, plan_merge

__all__ = ["Doubt", "Merge", "plan_merge"]
