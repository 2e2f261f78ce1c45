"""The sampling that TGI and SGLang start from, whatever the flags make of llama.cpp's."""

from dataclasses import replace
from typing import Final

from manyslot.server.api.options import Settings, read_seed, read_settings
from manyslot.server.api.sampling import WHOLE_CONTEXT
from manyslot.server.api.service import Service
from manyslot.server.http.fields import Fields
from manyslot.slots.request import Constraint, Sampling

# Both apply the temperature before they cut the candidates.
_NEUTRAL: Final = Sampling(chain="edtskpymx", temperature=1, top_k=0, top_p=1, min_p=0, repeat_last_n=WHOLE_CONTEXT)
_RANGES: Final = {"temperature": (0,), "top_k": (-1,), "top_p": (0, 1), "min_p": (0, 1), "typical_p": (0, 1)}


def neutral_settings(service: Service, parameters: Fields, constraint: Constraint | None, limit: int) -> Settings:
    """Reads /completion's fields, which cover theirs. Blocks: call it through `service.off_loop`.

    The caller leaves out of `parameters` the fields that it made `constraint` from.
    """
    for name, span in _RANGES.items():  # refused here, where /completion clamps
        parameters.number(name, None, *span)
    defaults = replace(service.defaults, sampling=_NEUTRAL, max_new_tokens=limit, stop=())
    settings = read_settings(parameters, defaults, service.vocabulary)
    return replace(
        settings,
        sampling=replace(settings.sampling, constraint=constraint or settings.sampling.constraint),
        seed=read_seed(parameters, defaults.seed, random_seeds=(-1,)),
    )
