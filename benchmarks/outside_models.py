"""The models that torchvision and timm implement, and how their weights are named there."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from gtdp_jax.models.resnet import TORCHVISION_NAMES


def resnet18() -> nn.Module:
    from torchvision import models

    return models.resnet18(num_classes=10)


def swin() -> nn.Module:
    from torchvision.models import swin_transformer as swin

    return swin.SwinTransformer(
        patch_size=[2, 2],
        embed_dim=96,
        depths=[2, 2, 6, 2],
        num_heads=[3, 6, 12, 24],
        window_size=[4, 4],
        stochastic_depth_prob=0.2,
        num_classes=10,
        block=swin.SwinTransformerBlockV2,
        downsample_layer=swin.PatchMergingV2,
    )


def levit(
    size: tuple[int, int] = (32, 32),
    widths: tuple[int, ...] = (384, 512, 768),
    heads: tuple[int, ...] = (6, 9, 12),
    depth: int = 4,
) -> nn.Module:
    from timm.models.levit import Levit

    depths = (depth,) * len(widths)
    model = Levit(size, 3, 10, widths, 32, depths, heads, drop_path_rate=0.1)
    for module in model.modules():
        # In evaluation timm keeps the gathered biases, and their gradient's graph with them.
        if hasattr(module, "attention_bias_cache"):
            module.attention_bias_cache = _Forgetful()  # type: ignore[assignment]
    return model


class _Forgetful(dict[str, Any]):
    def __contains__(self, key: object) -> bool:
        return False


BUILDERS: dict[str, Callable[[], nn.Module]] = {
    "resnet18_224": resnet18,
    "levit384": levit,
    "swin_v2": swin,
}

# Regular expressions that take our names to theirs, in turn.
RENAMES: dict[str, Sequence[tuple[str, Any]]] = {
    "resnet18_224": TORCHVISION_NAMES,
    "levit384": (
        (r"^head\.", "head.linear."),
        (r"^body\.", ""),
        ("head_norm", "head.bn"),
        (r"stem_conv(\d)", r"stem.conv\1.linear"),
        (r"stem_norm(\d)", r"stem.conv\1.bn"),
        (r"attention\.out", "attention.proj.ln"),
        (r"attention\.q\.", "attention.q.ln."),
        (r"mlp\.hidden", "mlp.ln1"),
        (r"mlp\.out", "mlp.ln2"),
        ("_shrink_attention", ".downsample.attn_downsample"),
        ("_shrink_", ".downsample."),
        (r"_block(\d)_", r".blocks.\1."),
        (r"\.attention\.", ".attn."),
        (r"stage(\d)", r"stages.\1"),
        ("dense", "linear"),
        ("norm", "bn"),
        ("offset_bias", "attention_biases"),
    ),
    "swin_v2": (
        (r"^body\.", ""),
        ("head_norm", "norm"),
        ("stem_conv", "features.0.0"),
        ("stem_norm", "features.0.2"),
        (r"stage(\d)_merge_norm", lambda stage: f"features.{2 * int(stage[1])}.norm"),
        (r"stage(\d)_merge", lambda stage: f"features.{2 * int(stage[1])}.reduction"),
        (r"stage(\d)_block", lambda stage: f"features.{2 * int(stage[1]) + 1}."),
        ("position_hidden", "cpb_mlp.0"),
        ("position_out", "cpb_mlp.2"),
        (r"attention\.out", "attention.proj"),
        ("attention", "attn"),
        ("qkv_bias", "qkv.bias"),
        ("log_scale", "logit_scale"),
        (r"\.hidden", ".mlp.0"),
        (r"\.out", ".mlp.3"),
    ),
}
