import json
import pickle

from streamconv.core.notes import Conflict, Note, without_kind


def test_a_message_is_plain_text_and_keeps_its_kind_when_pickled():
    for message in (Note("step", "Step 3."), Conflict("set", "n_head = 5")):
        copy = pickle.loads(pickle.dumps(message))
        assert (type(copy), copy.kind, copy) == (type(message), message.kind, message)
        assert json.loads(json.dumps(message)) == str(message)


def test_notes_are_filtered_by_kind_whatever_they_say():
    notes = [Note("step", "Any words."), Note("source", "Step 3 of run.").about("B")]
    assert without_kind(notes, "step") == ["B: Step 3 of run."]
