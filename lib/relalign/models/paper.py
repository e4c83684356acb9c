"""The paper's eleven models. The definition cell of notebook 02 restates this table, and a study trains that one."""

from functools import partial

from relalign.models.base import Builder, compose, readout
from relalign.models.esn import ESN
from relalign.models.mlp import MLPDecoder, MLPEncoder
from relalign.models.propagators import Identity, Koopman, NeuralODE
from relalign.models.recurrent import GRUDecoder, GRUEncoder, LatentGRU, ar_gru
from relalign.models.transformer import TransformerEncoder, latent_transformer, transformer_decoder

PAPER_MODELS: dict[str, Builder] = {
    "mlp": compose(MLPEncoder, Identity, partial(MLPDecoder, steps=1)),
    "koopman_mlp": compose(MLPEncoder, Koopman, MLPDecoder),
    "node_mlp": compose(MLPEncoder, NeuralODE, MLPDecoder),
    "gru": compose(GRUEncoder, LatentGRU, readout),
    "ar_gru": ar_gru,
    "koopman_gru": compose(GRUEncoder, Koopman, GRUDecoder),
    "node_gru": compose(GRUEncoder, NeuralODE, GRUDecoder),
    "transformer": compose(TransformerEncoder, latent_transformer, readout),
    "koopman_transformer": compose(TransformerEncoder, Koopman, transformer_decoder),
    "node_transformer": compose(TransformerEncoder, NeuralODE, transformer_decoder),
    "esn": ESN,
}
BUILT_IN = tuple(PAPER_MODELS)  # their names
