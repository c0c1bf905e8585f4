"""Adapters that PEFT made."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import byte_tokenizer, colour_rows
from transformers import AutoModel, AutoModelForCausalLM

from tutelage import InputError, Model


def peft_made(folder, loader=AutoModelForCausalLM, **config):
    torch.manual_seed(0)
    model = get_peft_model(loader.from_pretrained(folder), LoraConfig(init_lora_weights=False, **config)).eval()
    model.save_pretrained("adapter", save_embedding_layers=False)
    return model


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["q_proj"], "use_rslora": True},
        {"target_modules": ["q_proj"], "use_dora": True},
        {"target_modules": ["lm_head"]},  # which is tied to the embedding
        {"target_modules": ["embed_tokens"]},
    ],
)
def test_a_merged_adapter_has_pefts_log_probabilities(tiny_folder, config):
    theirs = peft_made(tiny_folder("qwen3"), **config)
    ((answer,),) = Model("adapter", precision="fp32").generate("abc", max_tokens=3, logprobs=True)
    tokens = torch.tensor([byte_tokenizer().encode("abc") + answer.token_ids])
    expected = theirs(tokens).logits[0, 2:-1].log_softmax(-1).gather(1, tokens[0, 3:, None])
    assert answer.logprobs == pytest.approx(expected.flatten().tolist(), abs=1e-4)


def test_an_adapter_for_another_class_of_model_is_refused(tiny_folder):
    peft_made(tiny_folder("llama"), AutoModel, target_modules=["q_proj"])
    with pytest.raises(InputError, match="another class of model"):
        Model("adapter").generate("abc")


def test_lora_is_not_joined_to_a_variant(tiny_folder):
    peft_made(tiny_folder("llama"), target_modules=["q_proj"], use_dora=True)
    with pytest.raises(InputError, match="more than a plain LoRA"):
        Model("adapter", template_type="plain").finetune(colour_rows())
