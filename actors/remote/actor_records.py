"""The records on a hosted actor's line. A packet has one, after the actor's number."""

# To the worker: (ATTACH, path), with a pickle; (CALL, number, name, kind, has_keywords, form,
# nbytes), with its parts; (WITHDRAW, number); (CONSUMED, number, weight); (HURRY); (LEAVE).
ATTACH, CALL, WITHDRAW, CONSUMED, HURRY, LEAVE = range(6)
# To the app: (DESCRIBE, members); (ANSWER, number, form, nbytes, seconds) and (ITEM, number, form,
# nbytes), with their parts; (END, number); (FAIL, number, failure, raised); (DISMISS, failure).
DESCRIBE, ANSWER, ITEM, END, FAIL, DISMISS = range(6)
