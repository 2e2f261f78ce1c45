"""Every family's forward pass, up to the final norm."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from manyslot.native.layers.attention import AttentionLayer, attend
from manyslot.native.layers.dense import Blocks, Rows
from manyslot.native.layers.experts import add_experts
from manyslot.native.layers.rope import Rope
from manyslot.native.layers.rotations import Rotations
from manyslot.native.models.architecture import EMBEDDING, OUTPUT_NORM, QKV_BIASES, Architecture, Shapes, layer_tensor
from manyslot.native.runtime.kv_pool import KvPool
from manyslot.native.runtime.pass_inputs import PassInputs
from manyslot.native.runtime.weights import Weights


@dataclass(frozen=True)
class Transformer:
    b: Blocks
    model: Architecture
    weights: Weights
    inputs: PassInputs
    pool: KvPool
    rotations: Mapping[Rope, Rotations]

    def forward(self) -> Rows:
        b, model, inputs = self.b, self.model, self.inputs
        x = b.embed(self.weights.stack(EMBEDDING), inputs.tokens, model.scales.embedding)
        for layer in range(model.layers):
            attended = self.attention(layer, self.norm(x, layer_tensor(layer, "attn_norm")))
            if layer == model.layers - 1:  # All KV is stored by now, so only rows that someone wants go on.
                x = b.select("last residual", x, inputs.output_rows)
                attended = b.select("last attended", attended, inputs.output_rows)
            self.add(x, attended, layer, model.stacks.attention_output, "post_attention_norm")
            normed = self.norm(x, layer_tensor(layer, "ffn_norm"))
            (self.add_experts if model.experts else self.add_feed_forward)(x, normed, layer)
        return self.norm(x, OUTPUT_NORM)

    def attention(self, layer: int, normed: Rows) -> Rows:
        model, vector = self.model, self.weights.vector
        qkv = self.b.project("qkv", normed, self.weights.stack(*names(layer, model.stacks.qkv)))
        settings = AttentionLayer(
            number=layer,
            scale=model.scales.attention or 1 / math.sqrt(model.head_size),
            window_tokens=model.window_of(layer),
            rotations=self.rotations[model.rope_of(layer)].address,
            partner_distance=model.rope.dimensions // 2 if model.family.rotates_halves else 1,
            biases=[vector(layer_tensor(layer, name)) for name in QKV_BIASES if model.qkv_bias],
            norms=[vector(layer_tensor(layer, f"attn_{part}_norm")) for part in "qk" if model.family.qk_norm],
            epsilon=model.norm_epsilon,
        )
        return attend(self.b, qkv, settings, self.pool, self.inputs)

    def add_feed_forward(self, x: Rows, normed: Rows, layer: int) -> None:
        stacks = self.model.stacks
        gate_and_up = self.b.project("gate and up", normed, self.weights.stack(*names(layer, stacks.gate_and_up)))
        self.add(x, gate_and_up.gated(self.model.family.gate), layer, stacks.down, "post_ffw_norm")

    def add_experts(self, x: Rows, normed: Rows, layer: int) -> None:
        model, stacks = self.model, self.model.stacks
        assert not model.family.post_norms and model.scales.residual == 1
        scores = self.b.project("scores", normed, self.weights.stack(*names(layer, stacks.router)))
        gate_and_up, down = (self.weights.experts(*names(layer, stack)) for stack in (stacks.gate_and_up, stacks.down))
        add_experts(self.b, x, normed, scores, model.chosen_experts, gate_and_up, model.family.gate, down)

    def add(self, x: Rows, rows: Rows, layer: int, stack: Shapes, post_norm: str) -> None:
        b, matrices, scale = self.b, self.weights.stack(*names(layer, stack)), self.model.scales.residual
        if self.model.family.post_norms:
            b.add(x, self.norm(b.project("branch", rows, matrices), layer_tensor(layer, post_norm)).scaled(scale))
        else:
            b.multiply(rows.scaled(scale), matrices, x, adds=True)

    def norm(self, rows: Rows, name: str) -> Rows:
        return rows.normed(self.weights.vector(name), self.model.norm_epsilon)


def names(layer: int, stack: Shapes) -> list[str]:
    return [layer_tensor(layer, name) for name in stack]
