"""Propagates placements through a graph, and plans them."""

from fxlathe.sharding_prop.annotation import describe, propagate
from fxlathe.sharding_prop.placements import ShardingError
from fxlathe.sharding_prop.planner import plan
from fxlathe.sharding_prop.rule import Rule, register_rule

__all__ = ["Rule", "ShardingError", "describe", "plan", "propagate", "register_rule"]
