import subprocess
import sys

import pytest
from pydantic import BaseModel, ValidationError, field_validator

from kinspace.core.errors import format_list, format_validation_error


class Credentials(BaseModel):
    password: str

    @field_validator("password")
    @classmethod
    def reject_password(cls, value):
        raise ValueError("it is too short")


class Account(BaseModel):
    credentials: list[Credentials]


@pytest.mark.parametrize(
    ("items", "expected"),
    [("", ""), ("ab", "a, b"), ("abc", "a, b and 1 more"), ("a" * 1002, "a, a and 1,000 more")],
    ids=["empty", "at_limit", "above_limit", "thousands"],
)
def test_format_list_counts_omitted_items(items, expected):
    assert format_list(list(items), 2) == expected


def test_format_validation_error_reports_first_error_without_input_value():
    with pytest.raises(ValidationError) as raised:
        Account.model_validate({"credentials": [{"password": "secret"}, {}]})
    error = raised.value
    assert format_validation_error(error) == "credentials.0.password: it is too short"
    assert format_validation_error(error, lambda location: "") == "it is too short"
    message = format_validation_error(error, lambda location: location[-1], keep_prefix=True)
    assert message == "password: Value error, it is too short"


def test_errors_module_does_not_import_pydantic():
    code = "import sys, kinspace.core.errors; print('pydantic' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
