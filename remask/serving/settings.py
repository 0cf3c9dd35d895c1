"""The names by which `remask serve`, the models inside Triton and the gateway find each other."""

# While the file of this name exists, new requests are refused. Once it has text, those in flight
# end too, with the error `STOPPED`.
DRAIN_FILE = "REMASK_DRAIN_FILE"
STOPPED = "the server was stopped before the answer ended"
INSTANCES_FOLDER = "REMASK_INSTANCES_FOLDER"  # see instances.py
SERVER_KEYS_FILE = "REMASK_SERVER_KEYS_FILE"  # a JSON list, which `remask serve` writes
IN_FLIGHT_METRIC = "remask_requests_in_flight"
