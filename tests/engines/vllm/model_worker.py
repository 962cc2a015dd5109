"""A stand-in for what a vLLM worker has of the model: its config, its weights and its adapters, and their updates."""

from pathlib import Path
from types import SimpleNamespace

NO_FILES = str(Path(__file__).parent)


class Model:
    def __init__(self, modules):
        self.modules = modules
        self.parameters = {}

    def load_weights(self, weights):
        self.parameters.update(weights)

    def named_parameters(self):
        return self.parameters.items()

    def named_modules(self):
        return self.modules.items()


class LoraManager:
    def __init__(self):
        self.loaded = {}
        self._adapter_manager = SimpleNamespace(get_adapter=self.loaded.get)

    def add_adapter(self, lora_request):
        self.loaded[lora_request.lora_int_id] = self._load_adapter(lora_request)

    def _load_adapter(self, lora_request):
        return object()


class ModelRunner:
    def __init__(self, model, model_config):
        self.model, self.model_config = model, model_config
        self.lora_manager = LoraManager()

    def reload_weights(self, weights_iterator=None, weights_path=None, is_checkpoint_format=True):
        if weights_iterator is None:
            self.model_config.model = weights_path or self.model_config.model
            self.model.load_weights([])
        elif is_checkpoint_format:
            self.model.load_weights(weights_iterator)
        else:
            self.model.parameters.update(weights_iterator)


class ModelWorker:
    """Without a folder, it has dummy weights. Further keywords are fields of the model's config."""

    def __init__(self, folder=None, load_format="auto", backend=None, tp=1, modules=None, **fields):
        defaults = dict.fromkeys(("revision", "hf_config_path", "quantization", "quantization_config", "model_weights"))
        defaults |= {
            "model": str(folder or NO_FILES),
            "dtype": "torch.float32",
            "config_format": "auto",
            "hf_overrides": {},
            "hf_config": SimpleNamespace(to_dict=dict),
            "hf_text_config": SimpleNamespace(),
            "model_arch_config": SimpleNamespace(quantization_config=None),
            "disable_sliding_window": False,
        }
        model_config = SimpleNamespace(**defaults | fields)
        self.vllm_config = SimpleNamespace(
            model_config=model_config,
            load_config=SimpleNamespace(load_format=load_format if folder else "dummy", download_dir=None),
            weight_transfer_config=backend and SimpleNamespace(backend=backend),
            parallel_config=SimpleNamespace(tensor_parallel_size=tp),
            device_config=SimpleNamespace(device_type="cuda"),
            lora_config=SimpleNamespace(),
        )
        self.model_runner = ModelRunner(Model(modules or {}), model_config)
        self._weight_update_active = self._weight_update_is_draft = False

    def get_model(self):
        return self.model_runner.model

    def start_weight_update(self, is_draft=False):
        self._weight_update_active, self._weight_update_is_draft = True, is_draft

    def update_weights(self, weights):
        if not self._weight_update_active:
            raise RuntimeError("no update has been started")
        if not self._weight_update_is_draft:
            self.get_model().load_weights(weights)

    def finish_weight_update(self):
        self._weight_update_active = False

    def reset_weights(self):
        self.get_model().parameters.clear()

    def sleep(self, level=1):
        pass
