"""A trained model of either kind, and its file."""

from hpcpower.domain.errors import InputError
from hpcpower.learning.archive import unpack
from hpcpower.predict.boosted import FORMAT, BoostedModel
from hpcpower.predict.published import PublishedModel
from hpcpower.predict.settings import DEFAULT_MODEL

Model = BoostedModel | PublishedModel

_DAMAGE = (AttributeError, LookupError, OverflowError, TypeError, ValueError)


def model_from_bytes(data: bytes) -> Model:
    try:
        header, arrays = unpack(data)
        if header["format"] != FORMAT:
            raise InputError(f"the model file has format {header['format']}, not {FORMAT}; run `hpcpowerctl train`")
        if header["name"] == DEFAULT_MODEL:
            return BoostedModel.from_parts(header, arrays)
        return PublishedModel.from_parts(header, arrays)
    except _DAMAGE as error:
        raise InputError(f"the model file is damaged ({error}); run `hpcpowerctl train` to rebuild it") from error
