import peft
import pytest
import transformers
from torch import nn

from compile_models import SIZES, Block, Stack, causal_lm
from leantrain_compile import find_blocks


class OtherBlock(Block): ...


def holding(**children):
    model = nn.Module()
    for name, child in children.items():
        model.add_module(name, child)
    return model


def names(model, blocks=None):
    known = {module: name for name, module in model.named_modules()}
    return [known[block] for block in find_blocks(model, blocks)]


def test_lists_dicts_sequentials_and_attributes():
    assert names(Stack(depth=2)) == ["layers.0", "layers.1"]
    assert names(holding(x=nn.ModuleDict({"0": Block(), "1": OtherBlock()}))) == ["x.0", "x.1"]
    assert names(holding(x=nn.ModuleDict({"a": Block(), "b": Block(), "norm": nn.LayerNorm(8)}))) == [
        "x.a",
        "x.b",
    ]
    assert names(nn.Sequential(nn.Linear(3, 8), Block(), Block(), nn.Linear(8, 1))) == ["1", "2"]
    assert names(holding(a=Block(), b=Block(), head=nn.Linear(8, 1))) == ["a", "b"]
    assert names(holding(x=nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)]))) == ["x.0", "x.1"]


def test_mixed_types_and_a_shared_block():
    assert names(holding(x=nn.ModuleList([Block(), OtherBlock(), Block()]))) == ["x.0", "x.1", "x.2"]
    assert names(holding(x=nn.ModuleList([Block()] * 3))) == ["x.0"]
    assert names(nn.Sequential(*[Block()] * 3)) == ["0"]


def test_torchs_own_encoder_and_decoder():
    found = names(nn.Transformer(8, 2, 2, 1, 8, batch_first=True))
    assert found == ["encoder.layers.0", "encoder.layers.1", "decoder.layers.0"]


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "mixtral", "gpt2", "mamba"])
@pytest.mark.parametrize("adapted", [False, True])
def test_the_layers_of_a_causal_lm(model_type, adapted):
    model = causal_lm(model_type)
    layers = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    if adapted:
        targets = {"gpt2": ["c_attn"], "mamba": ["x_proj"]}.get(model_type, ["q_proj"])
        config = peft.LoraConfig(target_modules=targets, fan_in_fan_out=model_type == "gpt2")
        model = peft.get_peft_model(model, config)
    assert find_blocks(model) == list(layers)


def test_an_encoder_and_a_decoder():
    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=2, num_heads=2)
    found = names(transformers.T5ForConditionalGeneration(config))
    assert found == [f"{side}.block.{index}" for side in ("encoder", "decoder") for index in range(2)]


def test_a_vision_tower_and_its_language_model():
    sizes = {name: SIZES[name] for name in ("hidden_size", "intermediate_size", "num_attention_heads")}
    vision = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=2, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=causal_lm().config)
    found = find_blocks(transformers.LlavaForConditionalGeneration(config))
    assert [type(block).__name__ for block in found] == 2 * ["CLIPEncoderLayer"] + 3 * ["LlamaDecoderLayer"]


def test_stages_are_opened():
    config = transformers.SwinConfig(
        image_size=16, patch_size=2, embed_dim=4, depths=[2, 2], num_heads=[1, 2]
    )
    assert [type(block).__name__ for block in find_blocks(transformers.SwinModel(config))] == 4 * [
        "SwinLayer"
    ]


def test_instances_classes_and_predicates():
    model = Stack(depth=3)
    everything = names(model)
    for blocks in (model.layers, Block, [Block], iter(model.layers), lambda module: hasattr(module, "up")):
        assert names(model, blocks) == everything
    assert names(model, [model.layers[1], model.layers[1].up, model.head]) == ["head", "layers.1"]
    assert names(model, model.layers[2]) == ["layers.2"]


def test_mistakes_are_explained():
    assert find_blocks(nn.Linear(2, 2)) == []
    with pytest.raises(ValueError, match="not part of the model"):
        find_blocks(Stack(), [Block()])
    with pytest.raises(TypeError, match="modules, module classes or a predicate"):
        find_blocks(Stack(), "layers")
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        find_blocks(print)
