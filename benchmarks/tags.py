"""Rock type as a tag, compared with two baseline classifiers on DINOv2's class token."""

import json

import numpy as np
from harness import create_temporary_directory, parse_data_directory, print_metric, read_rows, run_cli
from peers import extract_class_tokens
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler


def main() -> None:
    rocks = parse_data_directory(__doc__) / "rocks"
    train, test = (list(read_rows(rocks / f"coords_{part}.csv")) for part in ("train", "test"))
    y_train, y_true = (np.array([name[0] for name in names]) for names in (train, test))
    with create_temporary_directory() as directory:
        (directory / "labels.csv").write_text(
            "image,tag\n" + "".join(f"{name},{name[0]}\n" for name in train)
        )
        run_cli(directory, "add", rocks / "images")
        model = json.loads(run_cli(directory, "tag", "labels.csv", "--out", "tags.csv", "--json").stdout)
        probabilities_by_name = read_rows(directory / "tags.csv", slice(3, None))
    probabilities = np.array([probabilities_by_name[name] for name in test])
    tags = np.array([tag_score["tag"] for tag_score in model["held_out"]])

    tokens = extract_class_tokens([rocks / "images" / name for name in train + test])[0]
    scaled = StandardScaler().fit(tokens[: len(train)]).transform(tokens)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    baselines = {
        "nearest neighbours": (
            GridSearchCV(KNeighborsClassifier(metric="cosine"), {"n_neighbors": [1, 3, 5, 10, 20]}, cv=folds),
            tokens,
        ),
        "logistic regression": (LogisticRegressionCV(cv=folds, scoring="accuracy", max_iter=1000), scaled),
    }
    scores = {
        name: float(np.mean(baseline.fit(rows[: len(train)], y_train).predict(rows[len(train) :]) == y_true))
        for name, (baseline, rows) in baselines.items()
    }
    accuracy = float(np.mean(tags[probabilities.argmax(axis=1)] == y_true))
    print_metric("accuracy of the likeliest tag on the 90", accuracy, minimum=max(scores.values()))
    for name, score in scores.items():
        print_metric(f"  {name} on the class token", score)
    for tag_score, predicted_positive in zip(model["held_out"], (probabilities > 0.5).T, strict=True):
        actual_positive = y_true == tag_score["tag"]
        for metric, value in (
            ("precision", actual_positive[predicted_positive].mean()),
            ("recall", predicted_positive[actual_positive].mean()),
        ):
            print_metric(f"{tag_score['tag']}: {metric} on the 90", value)
            print_metric("  reported", tag_score[metric])


if __name__ == "__main__":
    main()
