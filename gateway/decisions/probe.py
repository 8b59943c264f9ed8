"""Tells whether a model can answer with the letter of an option. Small ones can't."""

from gateway.decisions.questions import Option, Question
from gateway.decisions.readouts.base import Situation
from gateway.decisions.readouts.letters import Letters
from schemas.errors import InvalidRequestError

_QUESTION = "Who should deal with this?"
# Each state, with its right option first. None repeats a word of its state.
_CASES = (
    (
        "Water is dripping from under the sink.",
        "plumber, electrician, roofer, cleaner, gardener, chef",
    ),
    ("My molar aches when I chew.", "dentist, optician, dietitian, pharmacist, midwife, vet"),
    (
        "The lights flicker and a socket sparks.",
        "electrician, plumber, painter, glazier, locksmith, mason",
    ),
    ("Our terrier has stopped eating.", "vet, chef, dietitian, nurse, grocer, farmer"),
    (
        "I can't read road signs any more.",
        "optician, teacher, mechanic, librarian, translator, painter",
    ),
    (
        "The clutch slips going uphill.",
        "mechanic, mountain guide, cobbler, surveyor, tailor, pilot",
    ),
    ("These trousers are too long.", "tailor, barber, cobbler, carpenter, butcher, jeweller"),
    (
        "I left my keys inside and the door shut.",
        "locksmith, piano tuner, carpenter, postman, judge, banker",
    ),
    ("My landlord is suing me.", "lawyer, builder, estate agent, doctor, farmer, cleaner"),
    (
        "I don't know how much tax I owe.",
        "accountant, taxi driver, lawyer, cashier, teacher, nurse",
    ),
    (
        "This letter is in Finnish and I'm lost.",
        "translator, postman, tour guide, printer, sailor, poet",
    ),
    (
        "The hedge is blocking the path.",
        "gardener, banker, police officer, florist, roofer, driver",
    ),
)
_ALLOWED_MISTAKES = 3


async def reads_letters(letters: Letters) -> bool:
    """Stops at the first mistake too many, which makes it quick where it fails."""
    mistakes = 0
    for number, (state, listed) in enumerate(_CASES):
        right, *names = listed.split(", ")
        place = (number * 5 + 3) % (len(names) + 1)  # Every letter is right equally often.
        names.insert(place, right)
        question = Question("choice", _QUESTION, list(map(Option, names)), "probe")
        try:
            (reading,) = await letters.read_rotated(Situation(state), [question], 1)
        except InvalidRequestError:  # Its context is too short, or its template too strict.
            return False
        mistakes += reading.logits.index(max(reading.logits)) != place
        if mistakes > _ALLOWED_MISTAKES:
            return False
    return True
