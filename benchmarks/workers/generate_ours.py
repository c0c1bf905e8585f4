"""Generation by Tutelage, through its public interface and with no option set for speed."""

from importlib.metadata import version

from benchmarks.workers.generate_timed import time_generation
from benchmarks.workers.protocol import Answers, Generation, read_generation
from tutelage import Model


def main() -> None:
    work, settings = read_generation()
    model = Model(work.model, precision=settings.pop("precision"))

    def generate(work: Generation) -> Answers:
        groups = model.generate(work.prompts, **work.sampling, **settings)
        return [answer.token_ids for group in groups for answer in group]

    time_generation(work, generate, {"tutelage": version("tutelage")})


if __name__ == "__main__":
    main()
