"""Users' rows: reading them from anywhere, understanding their shape, and writing them out."""

from tutelage.data.corpus import Corpus, Piece
from tutelage.data.data import Data, DataSource, as_data, open_named, save_named
from tutelage.data.examples import Conversation
from tutelage.data.saved import names as saved_names
from tutelage.data.saved import saved_identity
from tutelage.data.writers import check_writable, write_rows

__all__ = [
    "Conversation",
    "Corpus",
    "Data",
    "DataSource",
    "Piece",
    "as_data",
    "check_writable",
    "open_named",
    "save_named",
    "saved_identity",
    "saved_names",
    "write_rows",
]
