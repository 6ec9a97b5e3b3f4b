"""What forked ranks find already imported."""

import os
import warnings

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_LOGGING_LEVEL": "ERROR", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
warnings.simplefilter("ignore")

import mlflow.store.tracking.sqlalchemy_store  # noqa: E402, F401
from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: E402, F401

import mrl.train.loop  # noqa: E402
import mrl.train.start  # noqa: E402, F401
