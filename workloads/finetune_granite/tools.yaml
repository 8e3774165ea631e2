# The generator's tools. Each argument lists the values to choose from.
values:
  city: &city [Oslo, Lima, Cairo, Osaka, Perth, Quito, Accra, Porto, Dakar, Hanoi, Tallinn, Nairobi, Calgary, Seville, Jaipur, Busan]
  currency: &currency [EUR, USD, JPY, CHF, INR, BRL, KES, NOK]
  day: &day [Monday, Tuesday, Wednesday, Thursday, Friday, Saturday]
  count: &count [2, 3, 5, 8, 12, 15, 20, 35, 48, 64, 90, 250]
  node: &node [gpu01, gpu07, gpu12, gpu33, gpu58, login2]

tools:
  get_weather:
    about: Current weather
    arguments: {city: *city}
    requests: ["What is the weather in {city}?", "Do I need a coat in {city}?"]
    result: {celsius: *count}
    answer: "It is {celsius} degrees in {city}."
  get_time:
    about: Local time
    arguments: {city: *city}
    requests: ["What time is it in {city}?", "Give me the local time for {city}."]
    result: {time: ["06:15", "09:40", "13:05", "22:30"]}
    answer: "It is {time} in {city}."
  convert_currency:
    about: Convert money
    arguments: {amount: *count, source: *currency, target: *currency}
    requests: ["Convert {amount} {source} to {target}.", "How much is {amount} {source} in {target}?"]
    result: {value: [4.2, 17.5, 96.1, 310.0]}
    answer: "That is {value} {target}."
  find_flights:
    about: Search flights
    arguments: {origin: *city, destination: *city}
    requests: ["Find flights from {origin} to {destination}.", "I need to fly to {destination} from {origin}."]
    result: {flights: *count}
    answer: "There are {flights} flights to {destination}."
  book_hotel:
    about: Book a room
    arguments: {city: *city, nights: [2, 3, 4, 7, 10]}
    requests: ["Book {nights} nights in {city}.", "Get me a hotel in {city} for {nights} nights."]
    result: {booking: [H204, H377, H918]}
    answer: "Your booking in {city} is {booking}."
  set_timer:
    about: Start a timer
    arguments: {minutes: *count}
    requests: ["Set a timer for {minutes} minutes.", "Wake me in {minutes} minutes."]
    result: {status: [running]}
    answer: "The timer for {minutes} minutes is {status}."
  add_event:
    about: Add to the calendar
    arguments: {title: [lunch, yoga, review, dentist, rehearsal], day: *day}
    requests: ["Put {title} in my calendar on {day}.", "Schedule {title} for {day}."]
    result: {status: [saved]}
    answer: "I have {status} {title} for {day}."
  translate:
    about: Translate a word
    arguments: {word: [bridge, winter, bread, river, window], language: [French, Polish, Swahili, Korean]}
    requests: ["Translate {word} into {language}.", "What is the {language} for {word}?"]
    result: {status: [sent]}
    answer: "The {language} translation has been {status} to your screen."
  track_parcel:
    about: Find a parcel
    arguments: {code: [PX104, PX552, LM730, LM018, QT466]}
    requests: ["Where is parcel {code}?", "Track {code} for me."]
    result: {city: *city}
    answer: "Parcel {code} is in {city}."
  stock_level:
    about: Count stock
    arguments: {item: [cables, fans, switches, drives, rails]}
    requests: ["How many {item} are left?", "Check our stock of {item}."]
    result: {units: *count}
    answer: "There are {units} {item}."
  set_thermostat:
    about: Set the heating
    arguments: {room: [kitchen, office, attic, hall], celsius: [17, 18, 19, 20, 21, 22]}
    requests: ["Set the {room} to {celsius} degrees.", "Make it {celsius} degrees in the {room}."]
    result: {status: [set]}
    answer: "The {room} is {status} to {celsius} degrees."
  node_state:
    about: State of a node
    arguments: {node: *node}
    requests: ["Is {node} up?", "Show the state of {node}."]
    result: {state: [idle, busy, drained]}
    answer: "{node} is {state}."
  cancel_job:
    about: Cancel a job
    arguments: {job_id: [1041, 2207, 3390, 7718, 9052]}
    requests: ["Cancel job {job_id}.", "Job {job_id} is stuck, please stop it."]
    result: {status: [cancelled]}
    answer: "Job {job_id} is {status}."
  find_recipe:
    about: Search recipes
    arguments: {ingredient: [lentils, leeks, tofu, plums, cod]}
    requests: ["What can I cook with {ingredient}?", "Find a recipe that uses {ingredient}."]
    result: {dish: [stew, pie, salad, curry]}
    answer: "Try a {dish} with {ingredient}."
  play_music:
    about: Play a genre
    arguments: {genre: [jazz, folk, techno, opera, blues]}
    requests: ["Play some {genre}.", "I feel like hearing {genre}."]
    result: {tracks: *count}
    answer: "I have queued {tracks} {genre} tracks."
  disk_usage:
    about: Size of a folder
    arguments: {path: [/data, /scratch, /srv/models, /var/log]}
    requests: ["How big is {path}?", "Check the disk usage of {path}."]
    result: {gigabytes: *count}
    answer: "{path} holds {gigabytes} GB."

# Requests that need no call.
small_talk:
  - ["Thanks, that is all.", "You are welcome."]
  - ["Good morning!", "Good morning. How can I help?"]
  - ["How many days has a week?", "Seven."]
  - ["What is the opposite of cold?", "Hot."]
  - ["Which is larger, 12 or 20?", "20 is larger."]
  - ["Never mind.", "All right."]
