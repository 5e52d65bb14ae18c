"""The classifier's sizes. The docstrings of the fields are the command's help."""

from dataclasses import dataclass

from optim_jax import _checks
from optim_jax.data.examples import MAX_VOCABULARY
from optim_jax.errors import OptionError


@dataclass(frozen=True)
class Model:
    """The network."""

    embedding: int = 100
    """Size of a word's vector."""
    projection: int = 200
    """Size of the layer before the convolution."""
    filters: int = 1000
    """Number of convolution filters."""
    width: int = 2
    """Tokens in a convolution window."""
    hidden: int = 1000
    """Size of the layer after the pooling."""
    embedding_scale: float = 0.1
    """Standard deviation of the initial word vectors."""
    dropout: float = 0.3
    """Dropout on word vectors and pooled features."""
    word_dropout: float = 0.1
    """Share of words hidden in training."""
    members: int = 1
    """Train this many networks side by side, and let them vote."""
    subwords: int = 0
    """Give vectors to this many character n-grams, for rare and misspelt words."""
    multi_label: bool = False
    """A text may have several labels, as in 8,20, or none. Each gets its own probability."""
    encoder: str | None = None
    """A folder or Hugging Face name of a BERT, such as sentence-transformers/all-MiniLM-L6-v2."""
    fine_tune: bool = False
    """Train the encoder too, which takes several times as long."""
    encoder_rate: float = 0.05
    """The size of the encoder's steps in fine-tuning, as a share of the network's."""

    def __post_init__(self) -> None:
        _checks.counting(**{k: v for k, v in vars(self).items() if k in set(SIZES) - {"subwords"}})
        _checks.non_negative(embedding_scale=self.embedding_scale, encoder_rate=self.encoder_rate)
        _checks.below_one(dropout=self.dropout, word_dropout=self.word_dropout)
        if self.encoder is not None and not self.encoder.strip():
            raise OptionError("--encoder needs a name or a folder")
        if self.members > MAX_MEMBERS:
            raise OptionError(f"members must be at most {MAX_MEMBERS}, got {self.members}")
        if not 0 <= self.subwords <= MAX_VOCABULARY:
            raise OptionError(f"subwords must be from 0 to {MAX_VOCABULARY:,}, got {self.subwords}")

    @property
    def is_plain(self) -> bool:
        return self.members == 1 and not self.subwords

    @property
    def scored_at_once(self) -> int:
        """The texts in a batch outside training. An encoder's tokens take far more room."""
        return 32 if self.encoder else 256


SIZES = ("embedding", "projection", "filters", "width", "hidden", "members", "subwords")
MAX_MEMBERS = 32
