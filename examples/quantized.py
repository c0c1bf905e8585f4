"""The same further pretraining twice, with and without qat, and each result's perplexity in int4."""

from reporting import arguments

from tutelage import Data, Model

options = arguments(
    __doc__,
    data="the folder of WikiText-2's valid.txt and test.txt",
    model="HuggingFaceTB/SmolLM2-135M",
    steps=12,
    lines=40,
)
train, test = Data(options.data / "valid.txt"), Data(options.data / "test.txt")[: options.lines]
shared = {"seq_len": 128, "batch_size": 4, "max_steps": options.steps, "seed": options.seed}

for qat in (None, "int4"):
    trained = Model(options.model).finetune(
        train, "pretrain", qat=qat, perform_eval=False, save_checkpoints=False, **shared
    )
    report = Model(trained.model_path, precision="int4").benchmark("perplexity", test, stride=128)
    print(f"qat={qat}: perplexity {report.metrics['perplexity']:.2f} in int4")
