"""Finds where a JAX task's random numbers come from, by following them through its traced steps."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from stoix_like.core.actions import dummy_action
from stoix_like.core.simulator import Simulator

KEY = "key"
Sources = frozenset[str]  # `KEY` for the key that the task is given, and the paths of its state.


def noise_sources(simulator: Simulator) -> list[Sources]:
    """What each random draw in a reset or a step depends on. A constant key depends on nothing."""
    key, action = np.zeros(2, np.uint32), dummy_action(simulator.spec.actions)
    state = jax.eval_shape(simulator.reset, key)[0]
    paths = (path[1:] for path, _ in jax.tree.leaves_with_path(state))
    of_state = [{f"state{jax.tree_util.keystr(path)}"} for path in paths]

    def draws(function: Callable, arguments: tuple, sources: Sequence[set[str]]) -> list[Sources]:
        found: list[Sources] = []
        _follow(jax.make_jaxpr(function)(*arguments).jaxpr, list(map(frozenset, sources)), found)
        return found

    of_step = draws(simulator.step, (state, action, key), [*of_state, set(), {KEY}])
    return draws(simulator.reset, (key,), [{KEY}]) + of_step


def _follow(jaxpr: Any, inputs: Sequence[Sources], draws: list[Sources]) -> list[Sources]:
    """The sources of a jaxpr's outputs. Those of each random draw in it are added to `draws`."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def sources(variables: Sequence[Any]) -> list[Sources]:
        return [
            frozenset() if isinstance(x, Literal) else known.get(x, frozenset()) for x in variables
        ]

    for equation in jaxpr.eqns:
        given = sources(equation.invars)
        if equation.primitive.name in ("random_bits", "random_gamma"):
            draws.append(given[0])
        ways = [_follow(inner, own, draws) for inner, own in _calls(equation, given)]
        ways = [way for way in ways if len(way) == len(equation.outvars)]
        outputs = zip(*ways, strict=True) if ways else [given] * len(equation.outvars)
        known.update(zip(equation.outvars, (frozenset().union(*x) for x in outputs), strict=True))
    return sources(jaxpr.outvars)


def _calls(equation: Any, given: list[Sources]) -> Iterator[tuple[Any, list[Sources]]]:
    """The jaxprs that an equation calls, with their inputs. A loop is followed for one turn."""
    for inner in jaxprs_in_params(equation.params):
        count = len(inner.invars)
        is_test = inner is getattr(equation.params.get("cond_jaxpr"), "jaxpr", None)
        if (
            count <= len(given) and not is_test
        ):  # What it does not take, such as an index, is first.
            yield inner, given[len(given) - count :]
