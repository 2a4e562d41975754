"""The table of kinds of node. Files store these names, so a name never changes."""

from cflow.blocks.attention.node import Attention
from cflow.blocks.delta_net.node import DeltaNet
from cflow.blocks.dense.node import Dense
from cflow.blocks.embedding.node import Embedding
from cflow.blocks.experts.node import Experts
from cflow.blocks.head.node import Head
from cflow.blocks.layer_embedding.node import LayerEmbedding
from cflow.blocks.norm.node import Norm
from cflow.blocks.projection.node import Projection
from cflow.blocks.scan.node import Scan
from cflow.blocks.short_conv.node import ShortConv
from cflow.blocks.sum.node import Sum
from cflow.model.nodes import Mixer, Node, Sublayer

KINDS: dict[str, type[Node]] = {
    each.kind: each
    for each in (
        Embedding,
        Sum,
        Norm,
        Attention,
        Scan,
        ShortConv,
        DeltaNet,
        Dense,
        Experts,
        LayerEmbedding,
        Projection,
        Head,
    )
}
SUBLAYERS = {name: each for name, each in KINDS.items() if issubclass(each, Sublayer)}
MIXERS = {name: each for name, each in KINDS.items() if issubclass(each, Mixer)}
