"""The same pretraining twice: quantized to int4 afterwards, and trained for int4 in its last phase."""

from reporting import arguments

from tutelage import Model

options = arguments(__doc__, data="a folder of train.txt and test.txt", steps=200, qat_start=0.5)
config = {"model_type": "gpt2", "vocab_size": 2048, "n_positions": 128, "n_embd": 64, "n_layer": 4, "n_head": 2}
shared = {"max_steps": options.steps, "perform_eval": False, "seed": options.seed}

for name, own in (("Afterwards", {}), ("With qat", {"qat": "int4", "qat_start": options.qat_start})):
    trained = Model.from_config(config, "small").finetune(options.data, "pretrain", **shared, **own)
    reports = (
        Model(trained.model_path, precision=each).benchmark("perplexity", options.data) for each in ("fp32", "int4")
    )
    print(
        "{}: perplexity {:.2f} in fp32 and {:.2f} in int4".format(
            name, *(each.metrics["perplexity"] for each in reports)
        )
    )
