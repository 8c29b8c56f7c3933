"""Studies with generated respondents: the latency of the next screen, and the answers saved by adaptive sampling."""

import asyncio
import time
from pathlib import Path

import httpx
import numpy as np
from harness import create_temporary_directory, parse_data_directory, print_metric, read_rows, run_server
from scipy.spatial.distance import cdist

import kinspace
from kinspace.learning.active_learning import EmbeddingPosterior
from kinspace.triplets import TSTE

RESPONDENT_COUNT, SCREEN_COUNT = 100, 20
NOISE, RANDOM_FRACTION, SEED_COUNT = 0.2, 0.15, 3


async def simulate_respondent(url: str, token: str, respondent: int) -> list[float]:
    """Answer each screen after 1 to 3 seconds, faster than people do, and return each request's latency in seconds."""
    random, seconds = np.random.default_rng(respondent), []
    async with httpx.AsyncClient(base_url=f"{url}/v1/study", params={"study": token}, timeout=60) as http:
        await asyncio.sleep(1 + 2 * random.random())
        turn = (await http.post("/turn", json={"respondent": str(respondent)})).json()
        while turn["options"]:
            await asyncio.sleep(random.uniform(1, 3))
            reply = {
                "respondent": str(respondent),
                "number": turn["number"],
                "chosen": [0, 1],
                "milliseconds": 1,
            }
            start = time.perf_counter()
            turn = (await http.post("/answers", json=reply)).raise_for_status().json()
            seconds.append(time.perf_counter() - start)
    return seconds


def benchmark_latency(images: Path) -> None:
    async def simulate_respondents(url: str, token: str) -> list[list[float]]:
        return await asyncio.gather(
            *(simulate_respondent(url, token, respondent) for respondent in range(RESPONDENT_COUNT))
        )

    with create_temporary_directory() as directory:
        with run_server(directory) as url, kinspace.Client(url=url) as client:
            client.add(images)
            study = client.ask("Which two are most alike?", screens=SCREEN_COUNT, catch_share=0)
            # Simulate the delay between creating a study and its first respondent.
            time.sleep(5)
            seconds = np.concatenate(asyncio.run(simulate_respondents(url, study.link.partition("=")[2])))
            client.export_answers(study.id, directory / "answers.csv")
        stored_count = len((directory / "answers.csv").read_text().splitlines()) - 1
    print_metric("the next screen, median ms", 1000 * np.median(seconds))
    print_metric("  95th percentile", 1000 * np.quantile(seconds, 0.95), maximum=100)
    print_metric("  answers lost", RESPONDENT_COUNT * SCREEN_COUNT - stored_count, maximum=0)


def simulate_study(
    true_positions: np.ndarray, random_fraction: float, answer_counts: list[int], seed: int
) -> list[float]:
    """Return t-STE's accuracy on random test triplets after each of `answer_counts` choose-2-of-3 answers.

    A question is drawn uniformly with probability `random_fraction`, and adaptively otherwise.
    """
    random, distances, pool = (
        np.random.default_rng(seed),
        cdist(true_positions, true_positions),
        np.arange(len(true_positions)),
    )
    test_triplets = np.random.default_rng(99).random((10_000, len(true_positions))).argsort(axis=1)[:, :3]
    test_triplets = np.where(
        (
            distances[test_triplets[:, 0], test_triplets[:, 1]]
            < distances[test_triplets[:, 0], test_triplets[:, 2]]
        )[:, None],
        test_triplets,
        test_triplets[:, [0, 2, 1]],
    )
    triplets, adaptive_triplets, posterior, last_fit_count, accuracies = [], [], None, 0, []
    for answer_count in range(1, answer_counts[-1] + 1):
        is_adaptive = random.random() >= random_fraction
        shown = np.array(
            posterior.select_question(pool, 3, random)
            if is_adaptive and posterior
            else random.choice(pool, 3, replace=False)
        )
        odd = np.argmin(distances[shown[[1, 0, 0]], shown[[2, 2, 1]]] * np.exp(random.normal(0, NOISE, 3)))
        a, b = np.delete(shown, odd)
        for destination in (triplets, adaptive_triplets)[: 1 + is_adaptive]:
            destination += [(a, b, shown[odd]), (b, a, shown[odd])]
        if adaptive_triplets and answer_count >= 1.05 * last_fit_count + 10:
            posterior, last_fit_count = (
                EmbeddingPosterior.fit(
                    np.array(adaptive_triplets, np.int32),
                    np.ones(len(adaptive_triplets)),
                    len(true_positions),
                    len(adaptive_triplets) // 2,
                ),
                answer_count,
            )
        if answer_count in answer_counts:
            accuracies.append(
                TSTE(n_components=8, n_objects=len(true_positions), random_state=0)
                .fit(np.array(triplets))
                .score(test_triplets)
            )
    return accuracies


def main() -> None:
    rocks = parse_data_directory(__doc__) / "rocks"
    benchmark_latency(rocks / "images")
    true_positions = np.array(list(read_rows(rocks / "coords_train.csv").values()))
    random_counts, adaptive_counts = [1500, 3000, 4500, 6000, 9000, 12_000], [3000, 6000]
    random_accuracies = np.mean(
        [simulate_study(true_positions, 1, random_counts, seed) for seed in range(SEED_COUNT)], axis=0
    )
    adaptive_accuracies = np.mean(
        [
            simulate_study(true_positions, RANDOM_FRACTION, adaptive_counts, seed)
            for seed in range(SEED_COUNT)
        ],
        axis=0,
    )
    for count, accuracy in zip(adaptive_counts, adaptive_accuracies, strict=True):
        print_metric(f"accuracy after {count:,} adaptive answers", accuracy)
        print_metric("  after as many random ones", random_accuracies[random_counts.index(count)])
        print_metric(
            "  random ones needed for that, as a multiple",
            np.interp(accuracy, random_accuracies, random_counts) / count,
            minimum=2,
        )


if __name__ == "__main__":
    main()
