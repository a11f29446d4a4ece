//! What makes a module a model of speech. The names here are stored in `.fg` files, so none of them may change.

use flowg_ir::{Metadata, MetadataValue};

/// Whisper's languages, each as its code and its names.
const LANGUAGES: &str = "af afrikaans;am amharic;ar arabic;as assamese;az azerbaijani;ba bashkir;be belarusian;\
    bg bulgarian;bn bengali;bo tibetan;br breton;bs bosnian;ca catalan,valencian;cs czech;cy welsh;da danish;de german;\
    el greek;en english;es spanish,castilian;et estonian;eu basque;fa persian;fi finnish;fo faroese;fr french;\
    gl galician;gu gujarati;ha hausa;haw hawaiian;he hebrew;hi hindi;hr croatian;ht haitian creole,haitian;\
    hu hungarian;hy armenian;id indonesian;is icelandic;it italian;ja japanese;jw javanese;ka georgian;kk kazakh;\
    km khmer;kn kannada;ko korean;la latin;lb luxembourgish,letzeburgesch;ln lingala;lo lao;lt lithuanian;lv latvian;\
    mg malagasy;mi maori;mk macedonian;ml malayalam;mn mongolian;mr marathi;ms malay;mt maltese;my burmese,myanmar;\
    ne nepali;nl dutch,flemish;nn nynorsk;no norwegian;oc occitan;pa punjabi,panjabi;pl polish;ps pashto,pushto;\
    pt portuguese;ro romanian,moldavian,moldovan;ru russian;sa sanskrit;sd sindhi;si sinhala,sinhalese;sk slovak;\
    sl slovenian;sn shona;so somali;sq albanian;sr serbian;su sundanese;sv swedish;sw swahili;ta tamil;te telugu;\
    tg tajik;th thai;tk turkmen;tl tagalog;tr turkish;tt tatar;uk ukrainian;ur urdu;uz uzbek;vi vietnamese;yi yiddish;\
    yo yoruba;yue cantonese;zh chinese,mandarin";

/// The most samples in a second or in a window, and the most tokens of a vocabulary or of a window.
const MAX_COUNT: usize = 1 << 24;

/// The description of a model that writes down speech, one window of a recording at a time.
///
/// | function | takes | does |
/// |---|---|---|
/// | `peak` | `samples`, `frames` | gives the greatest value in the first `frames` of the window's log-mel spectrogram |
/// | `encode` | those, and the whole recording's `peak` | leaves the encoder's keys and values in state |
/// | `decode` | `token`, `position` | gives the `logits` of the next token |
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Speech {
    /// The samples in a second.
    pub rate: usize,
    /// The samples in a frame of the spectrogram.
    pub frame: usize,
    /// The samples from one frame to the next.
    pub hop: usize,
    /// The frames in a window.
    pub frames: usize,
    /// How many tokens there are.
    pub vocabulary: usize,
    /// The most tokens in a window, with its prompt.
    pub positions: usize,
    /// The most without it, if that is limited too.
    pub most_tokens: Option<usize>,
    /// The token that starts a prompt.
    pub start: usize,
    /// The token that ends a window's text.
    pub end: usize,
    /// The token that asks for no timestamps. Those that follow it in the vocabulary are the timestamps.
    pub no_timestamps: Option<usize>,
    /// The latest timestamp that a window may start with, counted from the first.
    pub latest_start: Option<usize>,
    /// Whether even a recording of one window gets timestamps.
    pub has_timestamps: bool,
    /// The code and the token of each language. A model of English alone has none.
    pub languages: Vec<(String, usize)>,
    /// The token that asks for the words as they are spoken.
    pub transcribe: Option<usize>,
    /// The token that asks for them in English.
    pub translate: Option<usize>,
    /// The language's token unless another is asked for. Without one the language is detected.
    pub language: Option<usize>,
    /// The task's token unless another is asked for.
    pub task: Option<usize>,
    /// Tokens that are never chosen.
    pub suppressed: Vec<usize>,
    /// Tokens that no window's text starts with.
    pub suppressed_first: Vec<usize>,
}

fn key(name: &str) -> String {
    format!("speech.{name}")
}

impl Speech {
    /// The name of that function.
    pub const PEAK: &str = "peak";
    /// The name of that function.
    pub const ENCODE: &str = "encode";
    /// The name of that function.
    pub const DECODE: &str = "decode";
    /// The frames from one timestamp to the next.
    pub const FRAMES_OF_TIMESTAMP: usize = 2;

    /// Whether the module that has this metadata says that it is a model of speech.
    pub fn is_claimed(metadata: &Metadata) -> bool {
        metadata.get(&key("rate")).is_some()
    }

    /// The code of a language that is given as its code, its token's spelling or its English name.
    pub fn language_code(language: &str) -> String {
        let given = language.trim_start_matches("<|").trim_end_matches("|>").to_lowercase();
        let mut known = LANGUAGES.split(';').filter_map(|language| language.split_once(' '));
        known
            .find(|(_, names)| names.split(',').any(|name| name == given))
            .map_or(given.clone(), |(code, _)| code.into())
    }

    /// The token of a language that is given in one of those ways.
    pub fn language_token(&self, language: &str) -> Option<usize> {
        let code = Self::language_code(language);
        self.languages.iter().find(|(known, _)| *known == code).map(|&(_, token)| token)
    }

    pub(crate) fn write(&self, metadata: &mut Metadata) {
        let numbers = [
            ("rate", Some(self.rate)),
            ("frame", Some(self.frame)),
            ("hop", Some(self.hop)),
            ("frames", Some(self.frames)),
            ("vocabulary", Some(self.vocabulary)),
            ("positions", Some(self.positions)),
            ("most_tokens", self.most_tokens),
            ("start", Some(self.start)),
            ("end", Some(self.end)),
            ("no_timestamps", self.no_timestamps),
            ("latest_start", self.latest_start),
            ("transcribe", self.transcribe),
            ("translate", self.translate),
            ("language", self.language),
            ("task", self.task),
        ];
        for (name, number) in numbers {
            number.inspect(|&number| metadata.set(key(name), number as i64));
        }
        let (codes, tokens): (Vec<_>, Vec<_>) = self.languages.iter().cloned().unzip();
        let lists = [
            ("language_tokens", &tokens),
            ("suppressed", &self.suppressed),
            ("suppressed_first", &self.suppressed_first),
        ];
        for (name, tokens) in lists {
            metadata.set(key(name), Vec::from_iter(tokens.iter().map(|&token| token as i64)));
        }
        metadata.set(key("language_codes"), codes);
        metadata.set(key("has_timestamps"), self.has_timestamps);
    }

    /// The description that a module's metadata states, or what is wrong with it.
    pub fn read(metadata: &Metadata) -> Result<Self, String> {
        let wrong = |name: &str| format!("its {} is missing or out of range", key(name));
        let below = |name: &str, number: i64, end: usize| {
            usize::try_from(number).ok().filter(|&number| number < end).ok_or_else(|| wrong(name))
        };
        let optional = |name: &str, end| metadata.int(&key(name)).map(|number| below(name, number, end)).transpose();
        let size = |name: &str| optional(name, MAX_COUNT)?.filter(|&size| size > 0).ok_or_else(|| wrong(name));
        let (rate, vocabulary) = (size("rate")?, size("vocabulary")?);
        let token = |name: &str| optional(name, vocabulary);
        let tokens = |name: &str| match metadata.get(&key(name)) {
            Some(MetadataValue::Ints(ids)) => ids.iter().map(|&id| below(name, id, vocabulary)).collect(),
            _ => Err::<Vec<_>, _>(wrong(name)),
        };
        let codes = metadata.texts(&key("language_codes")).ok_or_else(|| wrong("language_codes"))?;
        let speech = Self {
            rate,
            frame: size("frame")?,
            hop: size("hop")?,
            frames: size("frames")?,
            vocabulary,
            positions: size("positions")?,
            most_tokens: optional("most_tokens", MAX_COUNT)?,
            start: token("start")?.ok_or_else(|| wrong("start"))?,
            end: token("end")?.ok_or_else(|| wrong("end"))?,
            no_timestamps: token("no_timestamps")?,
            latest_start: optional("latest_start", MAX_COUNT)?,
            has_timestamps: metadata.bool(&key("has_timestamps")) == Some(true),
            languages: codes.iter().map(|code| code.to_string()).zip(tokens("language_tokens")?).collect(),
            transcribe: token("transcribe")?,
            translate: token("translate")?,
            language: token("language")?,
            task: token("task")?,
            suppressed: tokens("suppressed")?,
            suppressed_first: tokens("suppressed_first")?,
        };
        if speech.frames * speech.hop < MAX_COUNT { Ok(speech) } else { Err(wrong("frames")) }
    }
}
