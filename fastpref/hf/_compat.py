"""What differs between the supported versions of Transformers, which are 4.57 and later."""

from typing import Any

import transformers

# Version 5 changed this name's capitals, and keeps the old spelling only as an alias.
PreTrainedConfig: Any = getattr(transformers, "PreTrainedConfig", None) or transformers.PretrainedConfig
