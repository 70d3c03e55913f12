"""The programs of one trainer. Each is traced and compiled when it is first needed."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trainrt.frontend.boundary import trace_outputs
from trainrt.frontend.compiled import Compiled, Variant
from trainrt.frontend.inference import name_root
from trainrt.frontend.recording import Stage
from trainrt.frontend.trace import Trace
from trainrt.graph import Value
from trainrt.ops import effects
from trainrt.runtime import Program, Storage
from trainrt.training import prefix_graph, reduction_graph, step_graph
from trainrt.training.formula_probe import FormulaProbe
from trainrt.training.metrics import Metrics
from trainrt.training.row_scaling import RowScalingCompiled
from trainrt.training.step_graph import Gradient

if TYPE_CHECKING:
    from trainrt.training.trainer import Trainer


class StepResult(NamedTuple):
    aux: Hashable | None  # its structure
    summed: int = 0  # the accumulator's bits that the step sets; none if it updates


class _ByRows:
    """For batches cut from one x and one y, the number of rows is enough to find the program.
    That saves a small model about as much time as shuffling costs it."""

    def __init__(self, compiled: Compiled | _ByRows) -> None:
        self._compiled = compiled
        self._ready: dict[int, tuple[Variant, Program, list[Any]]] = {}

    def prepare(
        self, batch: tuple[Any, Any], *, is_dry_run: bool = False
    ) -> tuple[Variant, Program, list[Any]]:
        ready = self._ready.get(len(batch[0]))
        if ready and ready[0].guards.hold():
            return ready[0], ready[1], [*batch, *ready[2]]
        variant, program, inputs = self._compiled.prepare(batch, is_dry_run=is_dry_run)
        # Not if an array had to be converted, or if the other inputs change from call to call.
        if inputs[0] is batch[0] and inputs[1] is batch[1] and variant.has_fixed_inputs:
            self._ready[len(batch[0])] = variant, program, inputs[2:]
        return variant, program, inputs


class Updates:
    """What a step does with its gradients: updates, adds them up, or updates with the sums."""

    def __init__(self, trainer: Trainer, compile_stage: Callable[[Stage], Compiled]) -> None:
        self._trainer = trainer
        self.update: Compiled | _ByRows = compile_stage(self._trace_update)
        self.add = compile_stage(self._trace_add)
        self.drain = compile_stage(self._trace_drain)
        self.flush = Compiled(self._trace_flush, [], trainer.kernels)

    def _trace_backward(
        self, trace: Trace, batch: tuple[Any, ...]
    ) -> tuple[Hashable | None, list[Gradient]]:
        """The structure of the aux, and the gradients, checked."""
        raise NotImplementedError

    def _trace_update(self, trace: Trace, batch: tuple[Any, Any]) -> StepResult:
        aux, gradients = self._trace_backward(trace, batch)
        self._trace_optimizer(trace, gradients, None)
        return StepResult(aux)

    def _trace_add(self, trace: Trace, batch: tuple[Any, Any]) -> StepResult:
        aux, gradients = self._trace_backward(trace, batch)
        return StepResult(aux, self._trainer.state.accumulator.trace_add(trace, gradients))

    def _trace_drain(self, trace: Trace, batch: tuple[Any, Any, int]) -> StepResult:
        accumulator = self._trainer.state.accumulator
        aux, gradients = self._trace_backward(trace, batch)
        totals = accumulator.trace_drain(trace, gradients, batch[2])
        self._trace_optimizer(trace, totals, trace.state(accumulator.scale, "scale"))
        return StepResult(aux)

    def _trace_flush(self, trace: Trace, pending: int) -> None:
        """Updates with the sums alone."""
        trainer, accumulator = self._trainer, self._trainer.state.accumulator
        name_root(trace, trainer.model)
        trainer.optimizer.begin_trace(trace)
        if totals := accumulator.trace_drain(trace, [], pending):
            self._trace_optimizer(trace, totals, trace.state(accumulator.scale, "scale"))

    def _trace_optimizer(
        self, trace: Trace, gradients: list[Gradient], scale: Value | None
    ) -> None:
        state = self._trainer.state
        trace.guards.watch_item(vars(state), "clips")
        max_norm = trace.state(state.max_norm, "clip_grad_norm") if state.clips else None
        step_graph.trace_update(trace, self._trainer.optimizer, gradients, scale, max_norm)


class ReducedUpdates(Updates):
    """The second half of a data-parallel step. Its gradients are all ranks' sum, in `flat`."""

    def __init__(self, trainer: Trainer, layout: reduction_graph.Layout) -> None:
        super().__init__(trainer, partial(Compiled, roots=[], kernels=trainer.kernels))
        self.layout = layout
        parameters = trainer.optimizer.parameters()
        size = sum(parameters[number].storage.array.size for number in layout.numbers)
        self.flat = Storage((size,), np.float32)

    def _trace_backward(
        self, trace: Trace, batch: tuple[Any, ...]
    ) -> tuple[Hashable | None, list[Gradient]]:
        trainer = self._trainer
        name_root(trace, trainer.model)
        trainer.optimizer.begin_trace(trace)
        gradients = reduction_graph.read_gradients(trace, trainer, self.layout, self.flat)
        step_graph.check_gradients(trace, gradients)
        trace.graph.counters.append(trainer.state.steps)
        return None, gradients


class Programs(Updates):
    """With `metrics`, even none, a step returns statistics in place of the loss's aux."""

    def __init__(self, trainer: Trainer, metrics: Metrics | None = None) -> None:
        roots = [trainer.model, trainer.loss_fn, *(metrics or {}).values()]
        compile_stage = partial(
            RowScalingCompiled,
            roots=roots,
            kernels=trainer.kernels,
            trace_user_code=self._trace_user_code,
        )
        super().__init__(trainer, compile_stage)
        self.metrics = metrics
        self.shard = compile_stage(self._trace_shard)
        self.gradients = compile_stage(self._trace_gradients)
        self.evaluate = compile_stage(self._trace_evaluate)
        self.prefix = compile_stage(self._trace_prefix)
        self.predict = Compiled(self._trace_predict, [trainer.model], trainer.kernels)
        self.probe = FormulaProbe(self._trace_forward, metrics or {}, compile_stage)

    def for_one_pair(self) -> Programs:
        """The same programs, for batches that are all cut from one pair of arrays."""
        programs = object.__new__(Programs)  # `copy.copy` takes half as long as a small step
        vars(programs).update(vars(self), update=_ByRows(self.update))
        return programs

    def _trace_shard(self, trace: Trace, batch: tuple[Any, Any]) -> reduction_graph.ShardResult:
        """The first half of a data-parallel step."""
        trainer, forward = self._trainer, self._trace_forward(trace, batch)
        outputs = reduction_graph.trace_shard_outputs(trace, trainer, forward, self.metrics)
        gradients = self._differentiate(trace, batch)
        return reduction_graph.output_gradients(trace, trainer, gradients, outputs)

    def _trace_gradients(self, trace: Trace, batch: tuple[Any, Any]) -> list[str]:
        trace.add_output(self._trace_forward(trace, batch).loss)
        trace.end_forward(commit=False)
        gradients = step_graph.trace_gradients(trace)
        for gradient in gradients:
            trace.add_output(gradient.value)
        return [gradient.name for gradient in gradients]

    def _trace_evaluate(self, trace: Trace, batch: tuple[Any, Any]) -> Hashable:
        formulas = self._trace_loss(trace, batch, self.metrics or {})
        trace.end_forward()
        prefix_graph.skip_prefix(trace, *batch[:2])
        effects.check_assignments(trace.graph)
        return formulas

    def _trace_predict(self, trace: Trace, x: Any) -> Hashable:
        structure = trace_outputs(trace, step_graph.call_model(trace, self._trainer.model, x))
        trace.end_forward()
        effects.check_assignments(trace.graph)
        return structure

    def _trace_prefix(self, trace: Trace, batch: tuple[Any, Any]) -> prefix_graph.Cacheable | None:
        self._trace_loss(trace, batch, self.metrics or {})
        trace.end_forward()
        return prefix_graph.keep_only_prefix(trace, batch[0])

    def _trace_user_code(self, trace: Trace, batch: tuple[Any, ...]) -> None:
        step_graph.trace_metrics(self._trace_forward(trace, batch), self.metrics or {})

    def _trace_loss(
        self, trace: Trace, batch: tuple[Any, ...], metrics: Metrics | None
    ) -> Hashable | None:
        return step_graph.trace_results(trace, self._trace_forward(trace, batch), metrics)

    def _trace_forward(self, trace: Trace, batch: tuple[Any, ...]) -> step_graph.Forward:
        trainer, pair = self._trainer, (batch[0], prefix_graph.target_of(batch[1]))
        trainer.optimizer.begin_trace(trace)
        return step_graph.trace_forward(trace, trainer.model, trainer.loss_fn, pair)

    def _trace_backward(
        self, trace: Trace, batch: tuple[Any, ...]
    ) -> tuple[Hashable | None, list[Gradient]]:
        aux = self._trace_loss(trace, batch, self.metrics)
        gradients = self._differentiate(trace, batch)
        trace.graph.counters.append(self._trainer.state.steps)
        return aux, gradients

    def _differentiate(self, trace: Trace, batch: tuple[Any, ...]) -> list[Gradient]:
        trace.target = trace.target._replace(memory_budget=self._trainer.memory_budget)
        trace.end_forward()
        prefix_graph.skip_prefix(trace, *batch[:2])
        self._refuse_lost_parameters(trace)
        gradients = step_graph.trace_gradients(trace)
        if not gradients:
            raise ValueError(f"Trainer: nothing trains, because {_why_nothing_trains(trace)}")
        step_graph.trace_checks(trace, gradients)
        return gradients

    def _refuse_lost_parameters(self, trace: Trace) -> None:
        """An optimizer may serve several models. So a parameter outside this one counts as lost
        only if the model once had it, or if the step reads another that nothing would train."""
        trainer = self._trainer
        read = [parameter for parameter, _ in trace.parameters]
        present = {*trainer.module.parameters(), *read}
        absent = [p for p in trainer.optimizer.parameters() if p not in present]
        known = trainer.state.parameter_names
        lost = [known[parameter] for parameter in absent if parameter in known]
        unheld = [
            value.placeholder.name
            for parameter, value in trace.parameters
            if value.placeholder and parameter.requires_grad and not trace.trains(parameter)
        ]
        if lost or (absent and unheld):
            raise ValueError(
                f"Trainer: the optimizer holds parameters that the model no longer has "
                f"({', '.join(lost) or f'{len(absent)} of them'})"
                + f", and lacks {', '.join(unheld)}" * bool(unheld)
                + "; after replacing a layer, make a new optimizer from model.parameters()"
            )


def _why_nothing_trains(trace: Trace) -> str:
    held = [parameter for parameter, _ in trace.parameters if trace.trains(parameter)]
    if not held:
        return "the step reads none of the optimizer's parameters; give it model.parameters()"
    if not any(parameter.requires_grad for parameter in held):
        return "the optimizer's parameters are frozen; call requires_grad_(True) on some"
    return "no gradient of the loss reaches a parameter; look for detach, no_grad or argmax"
