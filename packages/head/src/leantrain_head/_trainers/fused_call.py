"""Serve TRL's fused call from the model's own forward, and say where TRL would have guessed another head."""

import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _counting
from .._common.device import has_streams
from .._deferred.head_pass import HeadPass
from .._deferred.logit_losses import formula_and_source, tempered
from .._loss.linear_head import LinearHead, as_linear_head
from .._loss.objectives import head_report
from .._model.chunking import call_in_pass

_IGNORED = -100
_ARGUMENTS = (
    "labels",
    "shift_labels",
    "num_items_in_batch",
    "router_aux_loss_coef",
    "support_ids",
    "score_ids",
)
_FIELDS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_OPTIONS = ("original_forward", "temperature", "outputs", "logit_scale", "final_logit_softcapping")


class FusedCall:
    """Holds what a trainer asked of `add_fused_lm_head`. Only the closure of its forward records that."""

    def __init__(self, fused_forward: Any) -> None:
        self.options = dict(inspect.getclosurevars(fused_forward).nonlocals)
        self._arguments = set(fused_forward.__kwdefaults__) - {"fused_lm_head"}
        self._output_class = fused_forward.__globals__.get("FusedCausalLMOutput")
        self._has_compared = False

    def unknown_parts(self) -> list[str]:
        """Name what this version of TRL has added to the call, or lacks."""
        lacking = [name for name in _OPTIONS if name not in self.options]
        lacking += [] if self._output_class else ["FusedCausalLMOutput"]
        added = [*(self._arguments - set(_ARGUMENTS)), *(set(self.options.get("outputs", ())) - set(_FIELDS))]
        return sorted(lacking + added)

    def take_arguments(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Remove the arguments that are the fused call's own."""
        own = {name: kwargs.pop(name, None) for name in _ARGUMENTS}
        for name in ("support_ids", "score_ids"):
            if own[name] is not None:
                raise NotImplementedError(f"chunk_trainer cannot serve TRL's `{name}`. Call unchunk_trainer.")
        return own

    def serve(
        self, model: Any, forward: Callable[..., Any], own: dict[str, Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        config = model.config.get_text_config()
        chunking = model._chunking
        kwargs = {**kwargs, "use_cache": False, "return_dict": True}
        if getattr(config, "output_router_logits", False):
            kwargs.setdefault("output_router_logits", True)
        is_shifted = own["shift_labels"] is not None
        target = own["shift_labels"] if is_shifted else own["labels"][:, 1:]
        head_pass = HeadPass(chunking.chunk_bytes, for_loss=True, reported=chunking.reported)
        head_pass.must_not_wait = not torch.compiler.is_compiling()  # Nobody can read these logits later.
        if head_pass.must_not_wait and has_streams(target.device):
            head_pass.expectation = _counting.Expectation(target, 0)
        if self._has_compared or torch.compiler.is_compiling():
            output = call_in_pass(model, head_pass, forward, args, kwargs)
        else:
            output = self._call_and_compare(
                model, lambda: call_in_pass(model, head_pass, forward, args, kwargs)
            )
        if type(output.logits) is Tensor:
            head_pass.fall_back("the model did not return the logits of its head as they were deferred")

        fields = self._per_token(output.logits if is_shifted else output.logits[:, :-1], target, head_pass)
        count = own["num_items_in_batch"]
        loss = -fields["log_probs"].sum() / (
            fields["label_mask"].sum().clamp(min=1) if count is None else count
        )
        if kwargs.get("output_router_logits"):
            fields["aux_loss"] = _balancing_loss(output, config, kwargs.get("attention_mask"), loss)
            weight = own["router_aux_loss_coef"]
            weight = getattr(config, "router_aux_loss_coef", 0.0) if weight is None else weight
            loss = loss + weight * fields["aux_loss"]
        return self._output_class(loss=loss, **fields)

    def _per_token(self, logits: Tensor, target: Tensor, head_pass: HeadPass) -> dict[str, Tensor]:
        (formula, source) = formula_and_source("logits", logits)
        wanted = self.options["outputs"]
        target = target.to(formula.device)
        formula = tempered(formula, self.options["temperature"])
        asked = {
            "entropy": "entropy" in wanted,
            "mean": "mean_logits" in wanted,
            "predict": "is_top1" in wanted,
        }
        values, predicted = head_report(
            formula, target, head_pass.chunk_bytes, head_pass.expectation, **asked
        )
        counted = target != _IGNORED
        fields = {"log_probs": source.hand_out(values.logprob), "label_mask": counted}
        if asked["entropy"]:
            fields["entropy"] = source.hand_out(values.entropy)
        if asked["mean"]:
            fields["mean_logits"] = (values.logsumexp - values.smoothed).detach()
        if asked["predict"]:
            fields["is_top1"] = counted & (predicted == target)
        if "log_sum_sq_probs" in wanted:
            # Doubled logits give the target the probability p**2 / sum(p**2).
            with torch.no_grad():
                doubled = tempered(formula.detach(), 0.5)
                squared = head_report(doubled, target, head_pass.chunk_bytes, head_pass.expectation)[
                    0
                ].logprob
                fields["log_sum_sq_probs"] = 2 * values.logprob - squared
        return fields

    def _call_and_compare(self, model: nn.Module, call: Callable[[], Any]) -> Any:
        bodies: list[Any] = []
        with model.base_model.register_forward_hook(lambda _, __, output: bodies.append(output)):  # type: ignore[union-attr]
            output = call()
        self._has_compared = True
        head = as_linear_head(formula_and_source("logits", output.logits)[0])
        hidden = getattr(bodies[-1], "last_hidden_state", None) if bodies else None
        if difference := self._difference(model, head, hidden):
            warnings.warn(
                f"TRL takes the head of this {type(model).__name__} for one linear layer, scaled as it "
                f"guesses from the config. But {difference}. chunk_trainer follows the model's own forward, "
                "so its results differ from TRL's.",
                stacklevel=2,
            )
        return output

    def _difference(self, model: Any, head: LinearHead | None, hidden: Tensor | None) -> str | None:
        if head is None:
            return "its logits are made another way, as by an adapter or a subclass"
        scale = self.options["logit_scale"]
        softcap = self.options["final_logit_softcapping"]
        if not math.isclose(head.scale, scale, rel_tol=1e-6):
            return f"it scales them by {head.scale:g}, not by {scale:g}"
        if not math.isclose(head.softcap or 0, softcap or 0, rel_tol=1e-6):
            return f"its soft-cap is {head.softcap}, not {softcap}"
        if len(head.weight) != len(getattr(model.get_output_embeddings(), "weight", head.weight)):
            return f"it uses only {len(head.weight):,} of the layer's classes"
        if hidden is not None and not torch.equal(head.hidden, hidden.to(head.hidden)):
            return "it changes the hidden states before that layer"
        return None


def _balancing_loss(output: object, config: Any, attention_mask: Tensor | None, like: Tensor) -> Tensor:
    own = getattr(output, "aux_loss", None)
    routed = getattr(output, "router_logits", None)
    if isinstance(own, Tensor):
        return own.to(like.device)
    if not routed:
        return like.new_zeros(())
    # A model that makes it only with labels gets what TRL gives every model.
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    return torch.as_tensor(
        load_balancing_loss_func(routed, routed[0].shape[-1], config.num_experts_per_tok, attention_mask)
    )
