"""Commands that start and manage studies, which collect answers from respondents."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, FileText, Option, Typer

from ..options import Collection, Json
from ..output import format_table, open_client, print_message, print_result, print_warnings

app = Typer()

Address = Annotated[
    str, Option(envvar="KINSPACE_URL", help="Where respondents reach `kinspace serve`, for the link.")
]
_DEFAULT_ADDRESS = "http://127.0.0.1:8000"


@app.command("ask")
def start_study(
    question: Annotated[str, Argument(help='Such as "Which two taste most alike?"')],
    layout: Literal["2-of-3", "1-of-12", "4-of-12"] = "2-of-3",
    screens: Annotated[int, Option(help="The number of screens for each respondent.")] = 40,
    consent: Annotated[
        FileText | None, Option(encoding="utf-8-sig", help="A text file to agree to first.")
    ] = None,
    code: Annotated[str, Option(help="The completion code. By default it is random.")] = "",
    redirect: Annotated[
        str, Option(help="Where to go at the end. {respondent} and {code} are filled in.")
    ] = "",
    images: Annotated[int, Option(help="The maximum number of images to ask about.")] = 300,
    catch_share: Annotated[float, Option(help="The fraction of screens that are catch trials.")] = 0.1,
    skip_share: Annotated[float, Option(help="The fraction of 2-of-3 screens that may be skipped.")] = 0.2,
    random_share: Annotated[float, Option(help="The fraction of questions that are not adaptive.")] = 0.15,
    address: Address = _DEFAULT_ADDRESS,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Make a link at which people answer questions about the collection's images."""
    shares = {"catch_share": catch_share, "skip_share": skip_share, "random_share": random_share}
    texts = {"consent": consent.read() if consent else "", "code": code, "redirect": redirect}
    with open_client(collection) as client:
        study = client.ask(question, layout=layout, screens=screens, images=images, **shares, **texts)
        if client.alone:
            print_message("The link works while `kinspace serve` runs.")
    print_result(study, as_json, [address.rstrip("/") + study.link])
    print_message(f"This is study {study.id}. Its completion code is {study.settings.code}.")
    print_warnings([study.warning])


@app.command("studies")
def list_studies(
    revoke: Annotated[
        int | None, Option(metavar="STUDY", help="Close this study's link. Its answers stay.")
    ] = None,
    export: Annotated[
        tuple[int, Path] | None, Option(metavar="STUDY FILE", help="Write its answers as CSV or .xlsx.")
    ] = None,
    address: Address = _DEFAULT_ADDRESS,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """List the collection's studies."""
    with open_client(collection) as client:
        if revoke is not None:
            client.revoke(revoke)
        if export is not None:
            client.export_answers(*export)
        result = client.studies()
    rows = [
        (
            study.id,
            study.settings.layout,
            study.respondents,
            study.answers,
            study.accuracy,
            "revoked" if study.revoked else address.rstrip("/") + study.link,
        )
        for study in result
    ]
    print_result(
        result,
        as_json,
        format_table([("study", "layout", "respondents", "answers", "accuracy", "link"), *rows]),
    )
