"""The flags that steer rewriting."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RewriteOptions:
    rewrite: bool = False
    allow_lossy: bool = False
    rule: tuple[str, ...] = ()
    skip_rule: tuple[str, ...] = ()
    static_shapes: bool = False
